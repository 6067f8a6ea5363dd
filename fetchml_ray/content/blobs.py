"""Files stored under the SHA-256 of their bytes."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fetchml_ray.model.errors import NotFound, Refused
from fetchml_ray.model.files import replacing
from fetchml_ray.model.units import MB

CHUNK = 4 * MB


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
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise Refused(f"{digest!r:.80} is not a SHA-256 hash")
        return self.root.joinpath(digest[:2], digest)

    def missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in dict.fromkeys(digests) if not self.path(digest).exists()]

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
        """Stores the bytes only if they have the hash that the sender claims."""
        path = self.path(digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        actual = hashlib.sha256()
        with replacing(path, 0o444, durable) as stream:
            for chunk in chunks:
                actual.update(chunk)
                stream.write(chunk)
            if actual.hexdigest() != digest:
                raise Refused("a file changed while it was being sent; submit again")
