"""Where things lie in a node's work folder."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.protocol.attempt_folder import AttemptFolder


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

    def cached(self, name: str) -> Path:
        return self.caches / name

    def downloads(self, user: str, ids: str = "") -> Path:
        """`ids` sets apart those of jobs that run as another user of the node."""
        return self.cached(f"downloads-{quote(user, safe='')[:160]}+{ids}")
