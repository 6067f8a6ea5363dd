"""Makes a recording from the real framework."""

import asyncio
import signal
import tempfile
from pathlib import Path

from tests.frameworks.cuts import Surroundings, conduct, cuts_of
from tests.frameworks.recording import (
    UNDISTURBED,
    Entry,
    RecordedRun,
    Recording,
    Sequence,
    sequence_name,
)
from tests.frameworks.saves import files_in


class _Recorder(Surroundings):
    def __init__(self, run):
        super().__init__(run)
        self.entries = []

    async def after(self, operation, is_done):
        self.entries.append(Entry.of(self.run, operation, is_done))


def _replay(program, start, cut):
    """Returns what was observed, and each rank's files at the end."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        folders = [Path(scratch, str(rank)) for rank in range(program.nodes)]
        for folder in folders:
            folder.mkdir()
        run = start([(folder, folder, None) for folder in folders])
        observed = asyncio.run(conduct(program, run, Surroundings(run), cut))
        return observed, [files_in(folder) for folder in folders]


def _record_run(framework, cut):
    program = framework.program
    with framework.run_alone() as run:
        asyncio.run(conduct(program, run, recorder := _Recorder(run), cut))
        files = [files_in(folder) for folder in run.folders]
    sequence = Sequence(recorder.entries, list(run.exit_codes.items()))
    if cut and set(run.exit_codes.values()) == {128 + signal.SIGTERM}:
        return None  # The start of the undisturbed run stands for it.
    _, replayed = _replay(program, lambda places: RecordedRun(sequence, places, True), cut)
    assert replayed == files, f"{cut or program.name} changed files in a way that was not recorded"
    return sequence


def record(framework):
    program = framework.program
    sequences = {UNDISTURBED: _record_run(framework, None)}
    recording = Recording(program, sequences, framework.verdicts)
    cuts = cuts_of(program, recording.operations, every_sync=True)
    for cut in cuts:
        may_go_on = cut.way in ("exception", "term")
        if may_go_on and cut.syncs == "at" and (sequence := _record_run(framework, cut)):
            sequences[sequence_name(cut)] = sequence
    for cut in cuts:
        observed, _ = _replay(
            program, lambda places, cut=cut: recording.start((), places, cut), cut
        )
        for save in observed.reached:
            framework.verdict(save)
    recording.store()
    return recording
