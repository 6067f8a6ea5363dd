"""A job's run folder on the head: manifest, logs, results and the workspace files that it made."""

import json
from dataclasses import dataclass
from pathlib import Path

from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.outputs import AREAS, Outputs
from fetchml_ray.system.files import read_end, read_range, size_of, write_whole
from fetchml_ray.system.scan import PathInfo
from fetchml_ray.system.text import last_lines
from fetchml_ray.system.units import KB

_INDEX_VERSION = 1


@dataclass(frozen=True)
class Log:
    """Files read as one. Only the last may still grow, so an offset keeps its meaning."""

    parts: list[Path]

    @property
    def size(self) -> int:
        return sum(map(size_of, self.parts))

    def read(self, offset: int, size: int) -> bytes:
        for part in self.parts:
            if offset < (length := size_of(part)):
                return read_range(part, offset, size)
            offset -= length
        return b""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def build_log(self) -> Path:
        return self.path / "logs" / "build.log"

    def attempt_log(self, number: int) -> Path:
        return self.path / "logs" / f"attempt-{number}.log"

    def log(self, attempts: int) -> Log:
        return Log([self.attempt_log(number) for number in range(1, attempts + 1)])

    def create(self) -> None:
        for folder in (*(self.path / area for area in AREAS), self.build_log.parent):
            folder.mkdir(parents=True, exist_ok=True)

    def log_build(self, output: bytes) -> None:
        if output:
            with self.build_log.open("ab") as stream:
                stream.write(output)

    def write_manifest(self, manifest: Manifest) -> None:
        self.create()
        write_whole(self.path / "manifest.json", manifest.model_dump_json(indent=2) + "\n")

    def outputs(self) -> Outputs:
        """What the job had made when it was last collected."""
        index = self.path / "outputs.json"
        listed = json.loads(index.read_bytes())["outputs"] if index.exists() else {}
        return {path: PathInfo(*fields) for path, fields in listed.items()}

    def write_outputs(self, outputs: Outputs) -> None:
        document = {"format_version": _INDEX_VERSION, "outputs": outputs}
        write_whole(self.path / "outputs.json", json.dumps(document))


@dataclass(frozen=True)
class RunFolders:
    """The folder that holds every job's run folder."""

    path: Path

    def of(self, job: str) -> RunFolder:
        return RunFolder(self.path / job)


def tail_of(log: Path) -> str:
    return last_lines(read_end(log, 64 * KB))
