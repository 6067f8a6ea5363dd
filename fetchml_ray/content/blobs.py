"""Files stored under the SHA-256 of their bytes."""

import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fetchml_ray.model.errors import NotFound, Refused
from fetchml_ray.system.files import replacing
from fetchml_ray.system.units import MB

CHUNK = 4 * MB
_DIGEST = re.compile(r"[0-9a-f]{64}")


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while chunk := stream.read(MB):
            yield chunk


def digest_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(path):
        digest.update(chunk)
    return digest.hexdigest()


@dataclass(frozen=True)
class BlobStore:
    root: Path

    def path(self, digest: str) -> Path:
        return Path(self._filename(digest))

    def _filename(self, digest: str) -> str:
        if not _DIGEST.fullmatch(digest):
            raise Refused(f"{digest!r:.80} is not a SHA-256 hash")
        return f"{self.root}/{digest[:2]}/{digest}"

    def size(self, digest: str) -> int | None:
        try:
            # It runs for every file of every submit, and making a Path costs more than the call.
            return os.stat(self._filename(digest)).st_size  # noqa: PTH116
        except FileNotFoundError:
            return None

    def complete(self, prefix: str) -> str | None:
        """Expands a hash prefix. Returns None unless exactly one blob matches."""
        found = list((self.root / prefix[:2]).glob(f"{prefix}*"))
        return found[0].name if len(found) == 1 else None

    def keep_only(self, digests: Collection[str]) -> int:
        """Deletes all other blobs, and returns the bytes freed. Partial uploads stay for a day."""
        freed = 0
        for file in self.root.glob("*/*"):
            with suppress(FileNotFoundError):
                uploading = file.suffix == ".part" and time.time() - file.stat().st_mtime < 86400
                if file.name not in digests and not uploading:
                    freed += file.stat().st_size
                    file.unlink()
        return freed

    def missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in dict.fromkeys(digests) if self.size(digest) is None]

    def read(self, digest: str) -> bytes:
        try:
            return self.path(digest).read_bytes()
        except FileNotFoundError:
            raise NotFound(f"the content {digest[:12]} is not stored; submit again") from None

    def add(self, data: bytes) -> str:
        digest = digest_of(data)
        if self.missing([digest]):
            self.receive(digest, [data])
        return digest

    def receive(self, digest: str, chunks: Iterable[bytes], durable: bool = True) -> None:
        """Stores a blob, or raises Refused if its bytes do not match `digest`."""
        path = self.path(digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        actual = hashlib.sha256()
        with replacing(path, 0o444, durable) as stream:
            for chunk in chunks:
                actual.update(chunk)
                stream.write(chunk)
            if actual.hexdigest() != digest:
                raise Refused("a file changed while it was being sent; submit again")
