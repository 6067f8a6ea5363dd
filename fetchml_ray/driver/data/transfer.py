"""Sending content and earlier results to a node, a few megabytes at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from anyio.to_thread import run_sync

from fetchml_ray.content.blobs import CHUNK, BlobStore
from fetchml_ray.content.tree import Tree
from fetchml_ray.driver.metrics import Metrics
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.model.outputs import Outputs
from fetchml_ray.protocol import calls
from fetchml_ray.protocol.calls import Piece, Span
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system.files import read_range

_MAX_PER_BATCH = 500

K = TypeVar("K")


def in_batches(sizes: Iterable[tuple[K, int]]) -> Iterator[list[tuple[K, int, int]]]:
    """Cuts large things up and puts small ones together. Each part is a key, offset and size."""
    batch: list[tuple[K, int, int]] = []
    total = 0
    for key, size in sizes:
        for offset in range(0, size or 1, CHUNK):
            batch.append((key, offset, min(CHUNK, size - offset)))
            total += batch[-1][2]
            if total >= CHUNK or len(batch) >= _MAX_PER_BATCH:
                yield batch
                batch, total = [], 0
    if batch:
        yield batch


def span_batches(outputs: Outputs, paths: Iterable[str]) -> Iterator[list[Span]]:
    for batch in in_batches((path, outputs[path].size) for path in paths):
        yield [(path, outputs[path], offset, size) for path, offset, size in batch]


async def send_tree(
    store: BlobStore, tree: Tree, node: Node, build: calls.Build, metrics: Metrics
) -> None:
    """Sends the files that the node lacks. The list goes last, so a node that has it has them all."""
    sizes = {item.content: item.size for _, item in tree.files()} | {tree.id: len(tree.encoded)}

    def read(batch: list[tuple[str, int, int]]) -> list[Piece]:
        return [
            (digest, at, read_range(store.path(digest), at, size), at + size == sizes[digest])
            for digest, at, size in batch
        ]

    missing = await node.call(calls.FindMissingContent(node.content, list(sizes)))
    for batch in in_batches((digest, sizes[digest]) for digest in missing):
        pieces = await run_sync(read, batch)
        with metrics.transferring("to_node", sum(size for _, _, size in batch)):
            await node.call(calls.ReceiveContent(build, node.content, pieces))


async def send_outputs(
    run: RunFolder, outputs: Outputs, node: Node, folder: Path, link: bool, metrics: Metrics
) -> None:
    """Puts what an earlier attempt left into a fresh attempt's folder, as hard links if `link`."""

    def read(spans: list[Span]) -> list[tuple[Span, bytes]]:
        return [(span, read_range(run.path / span[0], span[2], span[3])) for span in spans]

    needed = await node.call(calls.RestoreLayout(folder, outputs, run.path if link else None))
    for spans in span_batches(outputs, needed):
        with metrics.transferring("to_node", sum(span[3] for span in spans)):
            await node.call(calls.RestoreBytes(folder, await run_sync(read, spans)))
