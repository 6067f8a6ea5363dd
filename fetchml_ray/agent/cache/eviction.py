"""Bringing a node's caches under their caps, the longest unused first."""

import subprocess
from collections.abc import Collection
from contextlib import suppress

from fetchml_ray.agent.cache.entry import CacheEntry, cache_locked
from fetchml_ray.content.tree import digests_in
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.system.files import remove_tree


def trim_caches(
    facts: NodeFacts, active: Collection[str], since: float, cap: int, download_cap: int
) -> int:
    """Returns the bytes freed. `active` was listed at `since`, so a later mark counts as active."""
    marked = facts.work.caches.glob("*.users")
    entries = [CacheEntry(users.with_suffix("")) for users in marked]
    downloads = [entry for entry in entries if entry.path.name.startswith("downloads-")]
    freed = 0
    for group, room in ((downloads, download_cap), (set(entries) - set(downloads), cap)):
        sizes = {}
        for entry in group:
            with suppress(FileNotFoundError):
                sizes[entry] = entry.size()
        excess = sum(sizes.values()) - room
        for entry in sorted(sizes, key=_last_used):
            if _evict(facts, entry, active, since, wanted=excess > 0):
                excess, freed = excess - sizes[entry], freed + sizes[entry]
    _sweep_content(facts)
    return freed


def _last_used(entry: CacheEntry) -> float:
    return max((mark.stat().st_mtime for mark in entry.users.iterdir()), default=0)


def _evict(
    facts: NodeFacts, entry: CacheEntry, active: Collection[str], since: float, wanted: bool
) -> bool:
    with cache_locked(facts.work.caches):
        marks = sorted((mark.stat().st_mtime, mark) for mark in entry.users.iterdir())
        # A file's time comes from a coarser clock than ours.
        idle = [mark for at, mark in marks if mark.name not in active and at < since - 0.02]
        if len(idle) < len(marks) or not wanted:
            for mark in idle[:-1]:
                mark.unlink()
            return False
        made = entry.published() or {}
        entry.ready.unlink(missing_ok=True)
        if made.get("image") and (engine := facts.engine(made["engine"])):
            subprocess.run(
                [*engine.command, "rmi", "--no-prune", made["image"]], capture_output=True
            )
        remove_tree(entry.path)
        remove_tree(entry.users)
    return True


def _sweep_content(facts: NodeFacts) -> None:
    """Removes the files of the trees that were evicted, unless a tree is on its way in."""
    store = facts.work.content
    with cache_locked(facts.work.caches):
        trees = [
            users.stem.removeprefix("tree-") for users in facts.work.caches.glob("tree-*.users")
        ]
        if not store.missing(trees):
            store.keep_only(digests_in(store, trees))
