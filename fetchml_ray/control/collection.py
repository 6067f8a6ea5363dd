"""Bringing an attempt's log and outputs into the run folder. Every step may be repeated."""

import asyncio
import errno
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fetchml_ray.agent.attempt.outputs import (
    Span,
    link_output,
    list_outputs,
    read_outputs,
    write_span,
)
from fetchml_ray.content.blobs import CHUNK
from fetchml_ray.control.nodes import Member
from fetchml_ray.control.transfer import span_batches
from fetchml_ray.model.outputs import AREAS, Outputs, link_stays_inside
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system.files import read_range, remove_path, size_of
from fetchml_ray.system.scan import FILE, FOLDER, LINK, scan_folder


@dataclass
class Collected:
    problems: dict[str, str] = field(default_factory=dict)
    retry: bool = False
    """The head could not store something that the node still has."""


async def pull_log(member: Member, folder: AttemptFolder, log: Path) -> bool:
    """Returns whether the run folder's log is the node's own file, and so needs no more pulling."""
    if member.machine.is_head:
        with suppress(OSError):
            os.link(folder.log, log)
        with suppress(OSError):
            if log.samefile(folder.log):
                return True
    while data := await member.call(read_range, folder.log, size_of(log), CHUNK):
        await asyncio.to_thread(_append, log, data)
        if len(data) < CHUNK:
            break
    return False


def _append(file: Path, data: bytes) -> None:
    with file.open("ab") as stream:
        stream.write(data)


async def pull_outputs(
    member: Member, folder: AttemptFolder, run: RunFolder, ended: bool
) -> Collected:
    listing = await member.call(list_outputs, folder, ended)
    mirror = _Mirror(run, listing.found, Collected(listing.problems))
    needed = await asyncio.to_thread(mirror.lay_out, folder if member.machine.is_head else None)
    try:
        for spans in span_batches(listing.found, needed):
            with member.moving("to_head", sum(span[3] for span in spans)):
                answers = await member.call(read_outputs, folder, spans)
            await asyncio.to_thread(mirror.store, spans, answers)
    finally:
        await asyncio.to_thread(mirror.finish)
    return mirror.collected


class _Mirror:
    """Makes the run folder match a listing. An old file goes only once all new ones are in."""

    def __init__(self, run: RunFolder, wanted: Outputs, collected: Collected) -> None:
        self._run, self._wanted, self.collected = run, wanted, collected
        self._draft = run.path / ".incoming"
        self._pending: set[str] = set()
        self._failed: set[str] = set()

    def _present(self) -> Outputs:
        return {
            f"{area}/{path}": output
            for area in AREAS
            for path, output in scan_folder(self._run.path, area).found.items()
        }

    def lay_out(self, link_from: AttemptFolder | None) -> list[str]:
        """Makes folders and links. Returns the files whose bytes must be fetched."""
        self._run.create()
        present = self._present()
        for path, output in sorted(self._wanted.items()):
            if output == present.get(path):
                continue
            target = self._run.path / path
            try:
                if path in present and not (present[path].kind == output.kind == FILE):
                    remove_path(target)
                if output.kind == FOLDER:
                    target.mkdir()
                elif output.kind == LINK and link_stays_inside(path, output.target):
                    target.symlink_to(output.target)
                elif output.kind == FILE and not _linked(link_from, path, target):
                    self._pending.add(path)
            except OSError as error:
                self._fail(path, error)
        return sorted(self._pending)

    def store(self, spans: list[Span], answers: list[bytes | str]) -> None:
        for span, answer in zip(spans, answers, strict=True):
            path = span[0]
            if isinstance(answer, str):
                self._fail(path, answer)
            elif path not in self._failed:
                try:
                    if write_span(self._draft, span, answer):
                        self._draft.replace(self._run.path / path)
                        self._pending.discard(path)
                except OSError as error:
                    self._fail(path, error)
                    self._draft.unlink(missing_ok=True)

    def finish(self) -> None:
        self._draft.unlink(missing_ok=True)
        present = self._present()
        if not self._pending and not self.collected.problems:
            for path in sorted(present.keys() - self._wanted.keys(), reverse=True):
                remove_path(self._run.path / path)
                del present[path]
        never_stored = {p: o for p, o in self._wanted.items() if o.kind not in (FILE, FOLDER)}
        try:
            self._run.write_outputs({**never_stored, **present})
        except OSError as error:
            self._fail("outputs.json", error)

    def _fail(self, path: str, cause: OSError | str) -> None:
        self._failed.add(path)
        if isinstance(cause, OSError):
            self.collected.retry |= cause.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = f"the head could not store it ({cause.strerror})"
        self.collected.problems[path] = cause


def _linked(folder: AttemptFolder | None, path: str, target: Path) -> bool:
    if folder is None:
        return False
    try:
        link_output(folder, path, target)
    except OSError:
        return False
    return True
