"""One job's provisioning on one node, and the builds that it shares with other jobs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.control.builds import Builds, Make, Waiter
from fetchml_ray.control.context import Context
from fetchml_ray.control.nodes import Member
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.spec.job import JobSpec

FRESH_FOR = 600
"""Seconds for which a resolution or a pull also serves jobs submitted after it."""

T = TypeVar("T")


@dataclass
class Errand:
    """What the job gets is written into this copy of its manifest."""

    context: Context
    builds: Builds
    member: Member
    manifest: Manifest
    spec: JobSpec
    waiter: Waiter
    report: Callable[[str | None], None] = lambda _: None
    """Tells the scheduler of a slow step, so that the slot goes to other jobs meanwhile."""
    pin: Callable[[Manifest], None] = lambda _: None
    """Stores the image and lock that the manifest has, or puts in those that were stored first."""

    async def build(self, doing: str | None, key: Hashable, make: Make[T]) -> T:
        if doing:
            self.report(doing)
        return await self.builds.share(key, self.member, make, self.waiter)

    async def cached(
        self,
        kind: str,
        doing: str | None,
        entry: CacheEntry,
        find: Callable[[str], Any],
        make: Make[Any],
    ) -> Any:
        meters, member, job = self.context.meters, self.member, self.manifest.id
        found = await member.call(find, job)
        meters.add("prewarm_misses" if found is None else "prewarm_hits", kind=kind)

        async def unless_made(shop: BuildFolder) -> Any:
            if (made := await member.call(find, job)) is not None:
                return made
            meters.add("prewarm_builds", kind=kind)
            with meters.timing("prewarm_seconds", kind=kind):
                return await make(shop)

        if found is not None:
            return found
        return await self.build(doing, (member.name, entry), unless_made)

    def fresh(self, note: str, seconds: float) -> Any:
        """The note, if the job was submitted no later than this long after it was made."""
        known, submitted = self.context.ledger.note(note), self.manifest.submitted_at.timestamp()
        return known if known and submitted < known["at"] + seconds else None
