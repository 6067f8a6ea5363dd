"""Getting a job's code and snapshot onto a node."""

import asyncio
from functools import partial
from typing import Any

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.agent.cache.snapshots import find_snapshot, lay_out_snapshot
from fetchml_ray.control.context import cached_tree
from fetchml_ray.control.provisioning.errand import Errand
from fetchml_ray.control.transfer import send_tree
from fetchml_ray.system.units import MB

LARGE = 32 * MB
"""Moving less than this is over so soon that the job keeps its place in line meanwhile."""


async def provide_tree(errand: Errand, id: str, what: str) -> None:
    if not errand.member.machine.is_head:
        tree = await asyncio.to_thread(cached_tree, errand.context.content, id)
        entry = CacheEntry(errand.member.facts.work.cached(f"tree-{id}"))
        send = partial(send_tree, errand.context, errand.member, tree, entry)
        await errand.cached(
            "transfer",
            f"copying {what}" if tree.size > LARGE else None,
            entry,
            entry.find,
            send,
        )


async def provide_snapshot(errand: Errand, id: str, linked: bool) -> str:
    member = errand.member
    await provide_tree(errand, id, "its snapshot")
    entry = CacheEntry(member.facts.work.cached(f"snapshot-{id}{'' if linked else '-copy'}"))

    async def make(_: BuildFolder) -> Any:
        return await member.call(lay_out_snapshot, entry, member.content, id, linked)

    await errand.cached(
        "snapshot", "checking its snapshot", entry, partial(find_snapshot, entry), make
    )
    return str(entry.path)
