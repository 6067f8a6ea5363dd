"""Secret values, each job's in an owner-only file that is removed once the job is final."""

import json
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from fetchml_ray.system.files import write_whole


@dataclass(frozen=True)
class Secrets:
    folder: Path

    def put(self, job: str, values: dict[str, str]) -> None:
        if values:
            write_whole(self.folder / job, json.dumps(values), 0o600)

    def share(self, owner: str, jobs: Iterable[str]) -> None:
        """Gives the jobs the owner's values. A link needs no write to disk of its own."""
        if (source := self.folder / owner).exists():
            for job in jobs:
                os.link(source, self.folder / job)

    def get(self, job: str) -> dict[str, str]:
        path = self.folder / job
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def drop(self, job: str) -> None:
        (self.folder / job).unlink(missing_ok=True)

    def keep_only(self, jobs: Collection[str]) -> None:
        for path in self.folder.glob("*"):
            if path.name not in jobs:
                path.unlink()
