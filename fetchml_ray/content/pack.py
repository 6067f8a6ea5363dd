"""The upload format for many blobs: each is a line with its hash and size, then its bytes."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from fetchml_ray.content.blobs import CHUNK, BlobStore, chunks_of
from fetchml_ray.model.errors import Refused
from fetchml_ray.system.units import MB

_HEADER = re.compile(rb"([0-9a-f]{64}) (\d{1,15})\n")


def pack(blobs: Iterable[tuple[str, str | bytes]]) -> Iterator[bytes]:
    """Encodes blobs as a stream, in pieces of about CHUNK bytes however small the files are."""
    piece = bytearray()
    for digest, source in blobs:
        size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
        piece += f"{digest} {size}\n".encode()
        for chunk in [source] if isinstance(source, bytes) else chunks_of(Path(source)):
            piece += chunk
            if len(piece) >= CHUNK:
                yield bytes(piece)
                piece.clear()
    yield bytes(piece)


def unpack(stream: IO[bytes], store: BlobStore, admit: Callable[[int], None]) -> None:
    """Stores the blobs of a stream. `admit` is called with each size first, and may raise."""
    while line := stream.readline(100):
        header = _HEADER.fullmatch(line)
        if not header:
            raise Refused("the upload is not a list of hashes, sizes and contents")
        admit(int(header[2]))
        store.receive(header[1].decode(), _take(stream, int(header[2])))


def _take(stream: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (chunk := stream.read(min(size, MB))):
        size -= len(chunk)
        yield chunk
