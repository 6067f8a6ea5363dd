"""Sending content and earlier results to a node, a few megabytes at a time."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from fetchml_ray.agent.attempt.outputs import Span, restore_bytes, restore_layout
from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.agent.cache.receiving import Piece, receive_pieces
from fetchml_ray.content.blobs import CHUNK
from fetchml_ray.content.tree import Tree
from fetchml_ray.control.context import Context
from fetchml_ray.control.nodes import Member
from fetchml_ray.model.outputs import Outputs
from fetchml_ray.protocol.attempt_folder import AttemptFolder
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
    context: Context, member: Member, tree: Tree, entry: CacheEntry, shop: BuildFolder
) -> Any:
    store = context.content
    # The list goes last, so a node that has the list has every file.
    sizes = {item.content: item.size for _, item in tree.files()} | {tree.id: len(tree.encoded)}

    def read(batch: list[tuple[str, int, int]]) -> list[Piece]:
        return [
            (digest, at, read_range(store.path(digest), at, size), at + size == sizes[digest])
            for digest, at, size in batch
        ]

    missing = await member.call(member.content.missing, list(sizes))
    for batch in in_batches((digest, sizes[digest]) for digest in missing):
        pieces = await asyncio.to_thread(read, batch)
        with member.moving("to_node", sum(size for _, _, size in batch)):
            await member.call(receive_pieces, member.content, shop, pieces)
    return await member.call(entry.publish, {"bytes": tree.size})


async def restore_outputs(
    run: RunFolder, outputs: Outputs, member: Member, folder: AttemptFolder, own: bool
) -> None:
    """Another job's files are always copied, since a link would let this job change them."""

    def read(spans: list[Span]) -> list[tuple[Span, bytes]]:
        return [(span, read_range(run.path / span[0], span[2], span[3])) for span in spans]

    link_from = run.path if own and member.machine.is_head else None
    needed = await member.call(restore_layout, folder, outputs, link_from)
    for spans in span_batches(outputs, needed):
        with member.moving("to_node", sum(span[3] for span in spans)):
            await member.call(restore_bytes, folder, await asyncio.to_thread(read, spans))
