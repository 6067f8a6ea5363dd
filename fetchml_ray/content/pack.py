"""The upload format for many blobs: each is a line with its hash and size, then its bytes."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from fetchml_ray.content.blobs import CHUNK, BlobStore, chunks_of
from fetchml_ray.content.bucket import Bucket
from fetchml_ray.model.errors import Refused
from fetchml_ray.system.units import MB

_HEADER = re.compile(rb"([0-9a-f]{64}) (\d{1,15})\n")


class InBucket(NamedTuple):
    bucket: Bucket
    key: str
    size: int


Source = str | bytes | InBucket
"""Where a blob's bytes are: at a path, right here, or in object storage."""


def open_source(source: Source) -> tuple[int, Iterable[bytes]]:
    """Its size, and its bytes, which are not read before they are asked for."""
    if isinstance(source, InBucket):
        return source.size, source.bucket.chunks(source.key)
    if isinstance(source, bytes):
        return len(source), [source]
    return Path(source).stat().st_size, chunks_of(Path(source))


def pack(blobs: Iterable[tuple[str, Source]]) -> Iterator[bytes]:
    """Encodes blobs as a stream, in pieces of about CHUNK bytes however small the files are."""
    piece = bytearray()
    for digest, source in blobs:
        size, chunks = open_source(source)
        piece += f"{digest} {size}\n".encode()
        for chunk in chunks:
            piece += chunk
            if len(piece) >= CHUNK:
                yield bytes(piece)
                piece.clear()
    yield bytes(piece)


def unpack(
    stream: IO[bytes], store: BlobStore, admit: Callable[[int], None], stored: Callable[[str], None]
) -> None:
    """Stores a stream's blobs. For each, `admit` gets its size and may raise, and `stored` its hash."""
    while line := stream.readline(100):
        header = _HEADER.fullmatch(line)
        if not header:
            raise Refused("the upload is not a list of hashes, sizes and contents")
        admit(int(header[2]))
        store.receive(header[1].decode(), _take(stream, int(header[2])))
        stored(header[1].decode())


def _take(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (chunk := stream.read(min(size, MB))):
        size -= len(chunk)
        yield chunk
