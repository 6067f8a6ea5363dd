"""A node's side of a transfer: blobs that arrive in pieces."""

from fetchml_ray.agent.build.folder import BuildFailed, BuildFolder
from fetchml_ray.content.blobs import BlobStore, chunks_of

Piece = tuple[str, int, bytes, bool]
"""A blob's hash, an offset, the bytes there, and whether they are its last."""


def receive_pieces(store: BlobStore, build: BuildFolder, pieces: list[Piece]) -> None:
    """A blob enters the store only when it is whole and has the right hash."""
    if build.dropped.exists():
        raise BuildFailed("no job needs this any more")
    for digest, offset, data, last in pieces:
        if last and not offset:
            store.receive(digest, [data])
            continue
        draft = build.folder / digest
        with draft.open("r+b" if offset else "wb") as stream:
            stream.seek(offset)
            stream.write(data)
        if last:
            store.receive(digest, chunks_of(draft))
            draft.unlink()
