"""Removing jobs, and the content and caches that nothing needs."""

import asyncio
import time
from contextlib import suppress

from fetchml_ray.agent.cache.eviction import trim_caches
from fetchml_ray.content.tree import digests_in
from fetchml_ray.control.cluster import NodeLost
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.crew import Crew
from fetchml_ray.model.errors import FetchError, Refused
from fetchml_ray.model.states import is_sweep
from fetchml_ray.system.files import remove_tree

_UPLOAD_PATIENCE = 6 * 3600


async def remove(context: Context, ids: list[str], user: str, force: bool) -> list[str]:
    """Removes all of them, or none."""
    ledger = context.ledger
    ids = list(dict.fromkeys(map(ledger.resolve, ids)))
    async with context.admitting.alone():
        ids = list(
            dict.fromkeys(
                [*ids, *(job for id in filter(is_sweep, ids) for job in ledger.sweeps.jobs(id))]
            )
        )
        with ledger.transaction():
            needed = ledger.needed_jobs()
            for id in ids:
                record = ledger.sweeps.get(id).template if is_sweep(id) else ledger.get(id)
                manifest = record.manifest
                if not manifest.state.final:
                    raise Refused(f"job {id} is {manifest.state}; cancel it first")
                if manifest.user != user and not force:
                    raise Refused(f"job {id} belongs to {manifest.user}; add --force to remove it")
                if record.owed and not force:
                    raise Refused(
                        f"job {id} still has results to collect or a tracker to close; add --force"
                    )
                if id in needed:
                    raise Refused(f"job {id} is still needed by {needed[id]}")
                ledger.remove(id)
    for id in ids:
        context.secrets.drop(id)
        await asyncio.to_thread(remove_tree, context.run_folder(id).path)
    return ids


async def sweep_content(context: Context) -> int:
    """Keeps what a kept job needs for a rerun, and what a client is about to submit."""
    store = context.content
    async with context.admitting.alone():
        trees, locks = context.ledger.content_in_use()
        keep = await asyncio.to_thread(digests_in, store, trees) | locks
        for tree, (at, digests) in list(context.uploading.items()):
            if time.monotonic() - at > _UPLOAD_PATIENCE:
                del context.uploading[tree]
            keep |= digests
        return await asyncio.to_thread(store.keep_only, keep)


async def trim(context: Context, crew: Crew, cap: int | None = None) -> dict[str, int]:
    """Returns the bytes freed on each node. `cap` takes the place of both settings."""
    settings, freed = context.settings, {}
    caps = (
        (settings.max_cache_size, settings.max_download_cache_size) if cap is None else (cap, cap)
    )
    async with context.trimming:
        for member in list(crew.nodes.members.values()):
            with suppress(NodeLost):
                try:
                    since = await member.call(time.time)
                    books = context.scheduler.state
                    active = {*crew.preparations.jobs, *books.allocations, *crew.prebuilder.active}
                    freed[member.name] = await member.call(
                        trim_caches, member.facts, active, since, *caps
                    )
                except (FetchError, OSError) as error:
                    log.warning("could not trim the caches of %s: %s", member.name, error)
    return freed
