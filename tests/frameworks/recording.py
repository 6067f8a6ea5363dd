"""A framework's recorded file operations and verdicts, which stand in for it where it is not installed."""

import json
import lzma
import signal
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from tests.frameworks.judge import Verdict
from tests.frameworks.operations import Operation
from tests.frameworks.programs import HERE, OUT
from tests.frameworks.saves import files_in, saves_among

UNDISTURBED = "undisturbed"
_CHANGES_CONTENT = ("open", "write", "truncate")


class Entry(NamedTuple):
    operation: Operation
    is_done: bool
    content: bytes | None
    """All of the file after the operation, if that may have changed it."""
    still_open: list[str]
    """What the rank then had open for writing."""

    @classmethod
    def of(cls, run, operation, is_done):
        """Reads what an operation of a real run has just done."""
        comes_in = operation.kind == "rename" and not operation.source
        content = None
        if is_done and (operation.kind in _CHANGES_CONTENT or comes_in):
            content = (run.folders[operation.rank] / operation.subject).read_bytes()
        return cls(operation, is_done, content, run.open_for_writing(operation.rank))


class Sequence(NamedTuple):
    entries: list[Entry]
    exit_codes: list[tuple[int, int]]
    """Each rank with its code, in the order in which they ended."""


def sequence_name(cut):
    return f"{cut.save}/{cut.rank}/{cut.index}/{cut.way}"


class RecordedRun:
    """Does to real folders what the recorded run did. It has the interface of `RealRun`."""

    def __init__(self, sequence, places, handles_sigterm=False, is_resumed=False):
        self.folders, self.exit_codes = [folder for folder, _, _ in places], {}
        self._tmp = [tmp for _, tmp, _ in places]
        self._entries, self._codes = deque(sequence.entries), dict(sequence.exit_codes)
        self._handles_sigterm, self._is_resumed = handles_sigterm, is_resumed
        self._open = {}

    def next(self):
        if self._entries:
            return self._entries[0].operation
        for rank, code in self._codes.items():
            self.exit_codes.setdefault(rank, code)
        return None

    def allow(self, operation):
        entry = self._entries.popleft()
        self._open[operation.rank] = entry.still_open
        if self._is_resumed:  # It has other files than the recorded run had by then.
            with suppress(OSError):
                (self.folders[operation.rank] / operation.subject).parent.mkdir(
                    parents=True, exist_ok=True
                )
                self._apply(entry)
        else:
            self._apply(entry)

    def fail(self, operation):
        self._open[operation.rank] = self._entries.popleft().still_open

    def signal(self, rank, number):
        """When one rank dies, the others fail where they are."""
        if not (number == signal.SIGTERM and self._handles_sigterm):
            self.exit_codes.setdefault(rank, 128 + number)
            self._entries.clear()
            self._codes = dict.fromkeys(self._codes, 1)

    def open_for_writing(self, rank):
        paths = () if rank in self.exit_codes else self._open.get(rank, ())
        return [path for path in paths if (self.folders[rank] / path).exists()]

    def close(self):
        """Nothing runs."""

    def _apply(self, entry):
        rank, kind, subject, source = entry.operation
        path = self.folders[rank] / subject
        if kind == "open" and entry.content:  # It was neither created nor emptied.
            return
        if kind in _CHANGES_CONTENT:
            path.write_bytes(entry.content)
        elif kind == "rename" and source:
            (self.folders[rank] / source).replace(path)
        elif kind == "rename":
            (self._tmp[rank] / "moved").write_bytes(entry.content)
            (self._tmp[rank] / "moved").replace(path)
        elif kind in ("mkdir", "unlink", "rmdir"):
            getattr(path, kind)()


class Recording:
    """It has the interface of `Framework`.

    It has the undisturbed run, each run that an exception cut, and those that went on after SIGTERM.
    """

    def __init__(self, program, sequences, verdicts):
        self.program, self.sequences, self.verdicts = program, sequences, verdicts
        self.operations = [entry.operation for entry in sequences[UNDISTURBED].entries]
        (self.weights,) = {each.subject for each in self.operations if each.kind == "weights"}

    @staticmethod
    def file_of(program):
        return HERE / "recordings" / f"{program.name}.json.xz"

    @classmethod
    def load(cls, program):
        stored = json.loads(lzma.decompress(cls.file_of(program).read_bytes()))
        contents = [None if each is None else bytes.fromhex(each) for each in stored["contents"]]
        sequences = {
            name: Sequence(
                [
                    Entry(Operation(*what), done, contents[at], held)
                    for what, done, at, held in rows
                ],
                codes,
            )
            for name, (rows, codes) in stored["sequences"].items()
        }
        verdicts = {key: Verdict(*verdict) for key, verdict in stored["verdicts"].items()}
        return cls(program, sequences, verdicts)

    def store(self):
        contents = {}
        sequences = {
            name: (
                [
                    entry._replace(content=contents.setdefault(entry.content, len(contents)))
                    for entry in sequence.entries
                ],
                sequence.exit_codes,
            )
            for name, sequence in self.sequences.items()
        }
        # Unlike base64, hexadecimal shows the compressor what two versions of a file have in common.
        texts = [None if each is None else each.hex() for each in contents]
        stored = {"sequences": sequences, "contents": texts, "verdicts": self.verdicts}
        self.file_of(self.program).write_bytes(lzma.compress(json.dumps(stored).encode(), preset=9))

    def close(self):
        """Nothing runs."""

    def verdict(self, save):
        return self.verdicts[save.fingerprint]

    def start(self, arguments, places, cut):
        if not cut:
            return RecordedRun(self._resumed(arguments, places), places, is_resumed=True)
        own = self.sequences.get(sequence_name(cut))
        handles_sigterm = bool(own) and cut.way == "term"
        return RecordedRun(own or self.sequences[UNDISTURBED], places, handles_sigterm)

    def _resumed(self, arguments, places):
        """What the script does with the files that a later attempt has."""
        verdicts = {
            self._start_of(own, *place) for own, place in zip(arguments, places, strict=True)
        }
        resumed, is_right = verdicts.pop()
        if resumed is None or verdicts:
            return Sequence([], [(rank, 1) for rank in range(len(places))])
        entries, steps = [], {}
        for entry in self.sequences[UNDISTURBED].entries:
            rank, kind, subject, _ = entry.operation
            if kind == "step":
                steps[rank] = int(subject)
            if kind == "weights" and not is_right:
                entries.append(entry._replace(operation=Operation(rank, kind, "other")))
            elif kind == "weights" or steps.get(rank, 1) > resumed:
                entries.append(entry)
        return self.sequences[UNDISTURBED]._replace(entries=entries)

    def _start_of(self, arguments, folder, _, log):
        """The verdict on the save that the script is given, or else on the last one that it finds.

        Files that the framework never left in that combination count as a save that it cannot load.
        """
        saves = saves_among(self.program, [files_in(folder)])
        if self.program.option:
            if self.program.option not in arguments:
                return Verdict(0, True)
            saves = [save for save in saves if str(folder / save.path) == arguments[-1]]
        elif not saves:
            return Verdict(0, True)
        verdict = self.verdicts.get(saves[-1].fingerprint) if saves else None
        if not verdict or verdict.resumed is None:
            what = sorted(saves[-1].files) if saves else f"a path that is no save in {OUT}"
            with log.open("a") as stream:
                print("cannot load" if verdict else "has no verdict on", what, file=stream)
        return verdict or Verdict(None, False)
