"""Where things lie in an attempt's folder. Every keeper imports this, so it imports little."""

from pathlib import Path
from typing import NamedTuple

WORKSPACE = "scratch/code"
"""Inside a job's folder. Its parent is the scratch space that scripts reach as `..`."""


class AttemptFolder(NamedTuple):
    path: Path

    @property
    def job(self) -> Path:
        """All that the job may write, apart from `tmp` and the caches."""
        return self.path / "job"

    @property
    def workspace(self) -> Path:
        return self.job / WORKSPACE

    @property
    def results(self) -> Path:
        return self.job / "results"

    @property
    def tmp(self) -> Path:
        return self.path / "tmp"

    @property
    def control(self) -> Path:
        """The named pipes between the keeper and the job's init process."""
        return self.path / "control"

    @property
    def log(self) -> Path:
        return self.path / "job.log"

    @property
    def runtime_log(self) -> Path:
        return self.path / "runtime.log"

    @property
    def baseline(self) -> Path:
        return self.path / "baseline.json"

    @property
    def launch(self) -> Path:
        """Written before anything is started. The reaper learns from it what to look for."""
        return self.path / "launch.json"

    @property
    def outcome(self) -> Path:
        """Written once nothing of the job is left."""
        return self.path / "outcome.json"

    @property
    def lock(self) -> Path:
        """Held for as long as the keeper lives."""
        return self.path / "keeper.lock"

    @property
    def usage(self) -> Path:
        return self.path / "usage.json"

    @property
    def sign_of_life(self) -> Path:
        """Touched by the driver, when the job has logged to its tracker."""
        return self.path / "sign-of-life"

    @property
    def address(self) -> Path:
        """Where the job's Jupyter server can be reached."""
        return self.path / "address"

    @property
    def cores(self) -> Path:
        return self.path / "cores.json"
