"""What a node keeps from job to job. All of it can be made again from what the head has.

An entry is a folder with two neighbours: `.json`, written once it is whole, and `.users`, where
each job that looks it up leaves a mark. An entry marked by an active job is never removed.
"""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fetchml_ray.system.files import locked, remove_tree, write_whole


@dataclass(frozen=True)
class CacheEntry:
    path: Path

    @property
    def ready(self) -> Path:
        return Path(f"{self.path}.json")

    @property
    def users(self) -> Path:
        return Path(f"{self.path}.users")

    def find(self, job: str) -> Any:
        """What was published, or None. Either way the entry is now in use by the job."""
        with cache_locked(self.path.parent):
            self.users.mkdir(parents=True, exist_ok=True)
            (self.users / job).touch()
            return self.published()

    def published(self) -> Any:
        return json.loads(self.ready.read_bytes()) if self.ready.exists() else None

    @contextmanager
    def making(self) -> Iterator[int]:
        """Yields a lock for the tools to share, so that one that outlives us spoils no later build."""
        with locked(Path(f"{self.path}.lock")) as held:
            self.ready.unlink(missing_ok=True)
            remove_tree(self.path)
            try:
                yield held
            except BaseException:
                remove_tree(self.path)
                raise

    def publish(self, result: Any) -> Any:
        write_whole(self.ready, json.dumps(result))
        return result

    def size(self) -> int:
        stated = (self.published() or {}).get("bytes")
        files = (Path(at, name) for at, _, names in os.walk(self.path) for name in names)
        return int(stated or sum(file.lstat().st_size for file in files))


def cache_locked(folder: Path) -> AbstractContextManager[int]:
    return locked(folder.with_suffix(".lock"))
