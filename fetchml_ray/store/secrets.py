"""Secret values, each job's in an owner-only file that is removed once the job is final."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fetchml_ray.model.files import write_whole


@dataclass(frozen=True)
class Secrets:
    folder: Path

    def put(self, job: str, values: dict[str, str]) -> None:
        if values:
            write_whole(self.folder / job, json.dumps(values), 0o600)

    def get(self, job: str) -> dict[str, str]:
        path = self.folder / job
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def drop(self, job: str) -> None:
        (self.folder / job).unlink(missing_ok=True)

    def keep_only(self, jobs: Collection[str]) -> None:
        for path in self.folder.glob("*"):
            if path.name not in jobs:
                path.unlink()
