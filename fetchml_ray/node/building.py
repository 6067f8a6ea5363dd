"""Running the tools that build things on a node, with their output in a log that can be followed."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.files import read_range, remove_tree, size_of
from fetchml_ray.model.text import last_lines
from fetchml_ray.model.units import KB
from fetchml_ray.node.folders import WorkFolder

_PRIVATE = ("RAY_", "FETCH_ML_", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PYTHONHOME")


class BuildFailed(FetchError):
    """The message ends with the tool's own explanation."""


@dataclass(frozen=True)
class Workshop:
    """One build. It ends early once its `dropped` file appears."""

    work: WorkFolder
    name: str
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def folder(self) -> Path:
        return self.work.drafts / self.name

    @property
    def log(self) -> Path:
        return self.folder / "build.log"

    @property
    def dropped(self) -> Path:
        return self.folder / "dropped"

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def drop(self) -> None:
        with suppress(FileNotFoundError):
            self.dropped.touch()

    def close(self) -> None:
        remove_tree(self.folder)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A path that does not exist yet, and is removed afterwards unless it was renamed."""
        path = self.folder / os.urandom(4).hex()
        try:
            yield path
        finally:
            remove_tree(path)

    def run(
        self,
        argv: Sequence[str | Path],
        failure: str,
        cwd: Path | None = None,
        variables: Mapping[str, str] | None = None,
        holding: int | None = None,
        quiet: bool = False,
    ) -> None:
        """`holding` is a lock to share with the tool. `quiet` drops its standard output."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_PRIVATE)}
        start = size_of(self.log)
        with self.log.open("ab") as log:
            tool = subprocess.Popen(
                argv,
                cwd=cwd or self.folder,
                env={**inherited, **(variables or {}), **self.secrets},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if quiet else log,
                stderr=log,
                pass_fds=[] if holding is None else [holding],
                start_new_session=True,
            )
        while tool.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                tool.wait(0.25)
            if tool.returncode is None and self.dropped.exists():
                os.killpg(tool.pid, signal.SIGKILL)
        if tool.returncode < 0:
            raise BuildKilled(f"{failure}: {Path(argv[0]).name} was killed")
        if tool.returncode:
            said = read_range(self.log, max(start, size_of(self.log) - 16 * KB), 16 * KB)
            raise BuildFailed(f"{failure}:\n{last_lines(said, 25)}")


class BuildKilled(BuildFailed):
    """It says nothing about the job, so the build is worth another try."""
