"""A node's side of a transfer: blobs that arrive in pieces, or that it fetches from storage."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.content.blobs import BlobStore, chunks_of, digest_of_file
from fetchml_ray.content.bucket import Bucket
from fetchml_ray.model.errors import BuildFailed, NotFound
from fetchml_ray.protocol.calls import Piece
from fetchml_ray.system.files import locked, size_of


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


def fetch_blobs(
    store: BlobStore, build: BuildFolder, bucket: Bucket, digests: dict[str, int]
) -> list[str]:
    """Returns those whose objects are damaged or gone. A cut download goes on where it stopped."""

    def fetch(digest: str) -> bool:
        if build.dropped.exists():
            raise BuildFailed("no job needs this any more")
        draft = store.path(digest).with_name(f".{digest}.part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        with locked(draft), suppress(NotFound):
            if not store.missing([digest]):
                draft.unlink(missing_ok=True)
                return True
            with draft.open("ab") as stream:
                if (offset := size_of(draft)) < digests[digest]:
                    stream.writelines(bucket.chunks(digest, offset))
            if digest_of_file(draft) == digest:
                draft.chmod(0o444)
                draft.replace(store.path(digest))
                return True
        draft.unlink(missing_ok=True)
        return False

    with ThreadPoolExecutor(8) as pool:
        return [
            digest
            for digest, whole in zip(digests, pool.map(fetch, digests), strict=True)
            if not whole
        ]


def forget_trees(store: BlobStore) -> bool:
    """If this is a node's own store, has the head check each tree in it again. Returns whether it is."""
    marks = list((store.root.parent / "caches").glob("tree-*.json"))
    for mark in marks:
        mark.unlink(missing_ok=True)
    return bool(marks)
