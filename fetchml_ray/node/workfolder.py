"""Where things lie in a node's work folder."""

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from urllib.parse import quote

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.model.files import locked, write_whole
from fetchml_ray.node.cache import CacheEntry
from fetchml_ray.node.folders import AttemptFolder


@dataclass(frozen=True)
class WorkFolder:
    path: Path
    home_id: str

    @property
    def label(self) -> str:
        """Marks the containers of this home on this node."""
        return f"{self.home_id}-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:6]}"

    @property
    def content(self) -> BlobStore:
        return BlobStore(self.path / "content")

    @property
    def caches(self) -> Path:
        return self.path / "caches"

    @property
    def drafts(self) -> Path:
        """What is half-built, and is renamed into place when it is whole."""
        return self.path / "drafts"

    @property
    def host_root(self) -> Path:
        return self.path / "root"

    @property
    def attempts(self) -> Path:
        return self.path / "attempts"

    def attempt(self, job: str, number: int) -> AttemptFolder:
        return AttemptFolder(self.attempts / f"{job}.{number}")

    def cached(self, name: str) -> CacheEntry:
        return CacheEntry(self.caches / name)

    def downloads(self, user: str, ids: str = "") -> CacheEntry:
        """`ids` sets apart those of jobs that run as another user of the node."""
        return self.cached(f"downloads-{quote(user, safe='')[:160]}+{ids}")


def claim_work_folder(base: Path, home_id: str, node_id: str, live: Collection[str]) -> WorkFolder:
    """This Ray node's own folder. Of several nodes on one machine, no two get the same."""
    base.mkdir(parents=True, exist_ok=True, mode=0o700)
    with locked(base / "lock"):
        owners = {file.parent: file.read_text() for file in base.glob("*/owner")}
        mine = [path for path, owner in owners.items() if owner == node_id]
        candidates = (base / f"{home_id}-{number}" for number in count(1))
        path = mine[0] if mine else next(p for p in candidates if owners.get(p) not in live)
        write_whole(path / "owner", node_id)
    return WorkFolder(path, home_id)
