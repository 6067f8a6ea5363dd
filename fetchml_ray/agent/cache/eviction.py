"""Evicting the least recently used entries, to keep a node's caches within their size limits."""

from collections.abc import Collection
from contextlib import suppress

from fetchml_ray.agent.cache.entry import CacheEntry, cache_locked
from fetchml_ray.agent.engine_commands import run_engine
from fetchml_ray.content.tree import digests_in
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.system.files import remove_tree


def trim_caches(
    facts: NodeFacts, active: Collection[str], since: float, cap: int, download_cap: int
) -> int:
    """Evicts unused entries until the caches fit their limits, and returns the bytes freed.

    `active` lists the jobs that were active at `since`. Entries used after that are kept too.
    """
    marked = facts.work.caches.glob("*.users")
    entries = [CacheEntry(users.with_suffix("")) for users in marked]
    downloads = [each for each in entries if each.path.name.startswith(("downloads-", "derived-"))]
    freed = 0
    for group, limit in ((downloads, download_cap), (set(entries) - set(downloads), cap)):
        sizes = {}
        for entry in group:
            with suppress(FileNotFoundError):
                sizes[entry] = entry.size()
        excess = sum(sizes.values()) - limit
        for entry in sorted(sizes, key=_last_used):
            # Each version of a user's code has an entry, and most of them stay empty.
            is_useless = entry.path.name.startswith("derived-") and not sizes[entry]
            if _evict(facts, entry, active, since, over_limit=excess > 0 or is_useless):
                excess, freed = excess - sizes[entry], freed + sizes[entry]
    _remove_unused_blobs(facts)
    return freed


def _last_used(entry: CacheEntry) -> float:
    return max((mark.stat().st_mtime for mark in entry.users.iterdir()), default=0)


def _evict(
    facts: NodeFacts, entry: CacheEntry, active: Collection[str], since: float, over_limit: bool
) -> bool:
    """Removes the entry if it is unused and `over_limit`, or else only prunes old markers."""
    with cache_locked(facts.work.caches):
        marks = sorted((mark.stat().st_mtime, mark) for mark in entry.users.iterdir())
        # A file's time comes from a coarser clock than ours.
        idle = [mark for at, mark in marks if mark.name not in active and at < since - 0.02]
        if len(idle) < len(marks) or not over_limit:
            for mark in idle[:-1]:
                mark.unlink()
            return False
        metadata = entry.published() or {}
        entry.ready.unlink(missing_ok=True)
        if metadata.get("image") and (engine := facts.engine(metadata["engine"])):
            run_engine(engine, "rmi", "--no-prune", metadata["image"])
        remove_tree(entry.path)
        remove_tree(entry.users)
    return True


def _remove_unused_blobs(facts: NodeFacts) -> None:
    """Removes the blobs of evicted trees. Does nothing while a tree is being transferred."""
    store = facts.work.content
    with cache_locked(facts.work.caches):
        trees = [
            users.stem.removeprefix("tree-") for users in facts.work.caches.glob("tree-*.users")
        ]
        if not store.missing(trees):
            store.keep_only(digests_in(store, trees))
