"""A real framework, which runs a job's attempts and says what it can load."""

import asyncio
import functools
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.frameworks.cuts import Surroundings, conduct
from tests.frameworks.judge import Verdict
from tests.frameworks.programs import STEPS
from tests.frameworks.real_run import Forker


class _Listing(Surroundings):
    def __init__(self, run):
        super().__init__(run)
        self.operations = []

    async def after(self, operation, is_done):
        self.operations.append(operation)


class Framework:
    def __init__(self, program):
        self.program, self.verdicts = program, {}
        self._forker = Forker(program.script)

    def close(self):
        self._forker.close()

    def start(self, arguments, places, cut):
        return self._forker.start(self.program, arguments, places)

    @contextmanager
    def run_alone(self, save=None):
        """Yields a run that has nothing to do with fetchml, in folders that have only this save."""
        arguments = self.program.arguments
        if save and self.program.option:
            arguments += [self.program.option, save.path]
        with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
            folders = [Path(scratch, str(rank)) for rank in range(self.program.nodes)]
            for folder in folders:
                folder.mkdir()
                if save:
                    save.write(folder)
            places = [(folder, scratch, folder / "log") for folder in folders]
            with closing(self.start([arguments] * len(places), places, None)) as run:
                yield run

    @functools.cached_property
    def _undisturbed(self):
        with self.run_alone() as run:
            observed = asyncio.run(conduct(self.program, run, listing := _Listing(run)))
            assert not any(run.exit_codes.values()), (run.folders[0] / "log").read_text()
        (weights,) = observed.weights
        return listing.operations, weights

    @property
    def operations(self):
        return self._undisturbed[0]

    @property
    def weights(self):
        return self._undisturbed[1]

    def verdict(self, save):
        """Has the script resume from this save and train to the end."""
        if save.fingerprint not in self.verdicts:
            with self.run_alone(save) as run:
                observed = asyncio.run(conduct(self.program, run, Surroundings(run)))
            if any(run.exit_codes.values()):
                verdict = Verdict(None, False)
            else:
                resumed = STEPS if observed.resumed is None else observed.resumed
                verdict = Verdict(resumed, observed.weights == {self.weights})
            self.verdicts[save.fingerprint] = verdict
        return self.verdicts[save.fingerprint]
