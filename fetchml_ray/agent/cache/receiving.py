"""A node's side of a transfer: blobs that arrive in pieces."""

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.content.blobs import BlobStore, chunks_of
from fetchml_ray.model.errors import BuildFailed
from fetchml_ray.protocol.calls import Piece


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
