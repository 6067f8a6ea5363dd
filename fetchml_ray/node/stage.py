"""Putting a job's code on a node, and making an attempt's folder from it."""

import json
import os
from importlib.resources import files
from pathlib import Path

from fetchml_ray.content.blobs import BlobStore, chunks_of
from fetchml_ray.content.tree import Tree, read_tree, write_tree
from fetchml_ray.model.files import remove_tree
from fetchml_ray.node.building import BuildFailed, Workshop
from fetchml_ray.node.folders import AttemptFolder
from fetchml_ray.node.scan import scan_folder

Piece = tuple[str, int, bytes, bool]
"""A blob's hash, an offset, the bytes there, and whether they are its last."""


def receive_pieces(store: BlobStore, shop: Workshop, pieces: list[Piece]) -> None:
    """A blob enters the store only when it is whole and has the right hash."""
    if shop.dropped.exists():
        raise BuildFailed("no job needs this any more")
    for digest, offset, data, last in pieces:
        if last and not offset:
            store.receive(digest, [data])
            continue
        draft = shop.folder / digest
        with draft.open("r+b" if offset else "wb") as stream:
            stream.seek(offset)
            stream.write(data)
        if last:
            store.receive(digest, chunks_of(draft))
            draft.unlink()


def stage_attempt(
    folder: AttemptFolder, store: BlobStore, tree: str | None, cache: Path | None
) -> None:
    remove_tree(folder.path)
    write_tree(store, read_tree(store, tree) if tree else Tree({}), folder.workspace)
    for path in filter(
        None, (folder.results, folder.job / "home", folder.tmp, folder.control, cache)
    ):
        path.mkdir(parents=True, exist_ok=True)
    for name in ("lifeline", "status", "log"):
        os.mkfifo(folder.control / name)
    init = files("fetchml_ray.node.runtimes") / "init.sh"
    (folder.control / "init.sh").write_bytes(init.read_bytes())
    folder.log.touch()
    folder.baseline.write_text(json.dumps(scan_folder(folder.workspace).found))
