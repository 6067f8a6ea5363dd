"""Following what a running job reports: its metrics and what it uses."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fetchml_ray.agent.attempt.metrics import Cursor, harvest
from fetchml_ray.control.cluster import NODE_FAULTS
from fetchml_ray.control.context import Context, set_within
from fetchml_ray.control.nodes import Member
from fetchml_ray.control.trackers import Trackers
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.store.metrics import MAX_NAMES, MetricLog
from fetchml_ray.system.units import counted

_INTERVAL = 1
_EAGER_INTERVAL = 0.1
_SEARCH_EVERY = 5
_EXCHANGE_EVERY = 2
_PATTERN_PATIENCE = 300


@dataclass
class Observation:
    """Of one attempt."""

    job: str
    number: int
    patterns: dict[str, str]
    metrics: MetricLog
    since: float = field(default_factory=time.monotonic)
    usage: dict[str, Any] = field(default_factory=dict)
    too_slow: set[str] = field(default_factory=set)
    unreadable: int = 0

    def notices(self, final: bool) -> list[str]:
        known, waited = self.metrics.state.counts, time.monotonic() - self.since > _PATTERN_PATIENCE
        silent = self.patterns.keys() - known.keys() - self.too_slow if final or waited else ()
        notices = [
            f"the pattern for the metric {name!r} never matched a number in the log"
            for name in sorted(silent)
        ]
        for name in sorted(self.too_slow):
            notices.append(f"the pattern for the metric {name!r} is too slow, and was dropped")
        if self.unreadable:
            lines = counted(self.unreadable, "line")
            notices.append(f"{lines} of the metrics file held no JSON object")
        if len(known) >= MAX_NAMES:
            notices.append(f"only the first {MAX_NAMES} metrics are kept")
        return notices


class Observer:
    def __init__(self, context: Context, trackers: Trackers) -> None:
        self._context, self._trackers = context, trackers
        self.current: dict[str, Observation] = {}
        self.is_eager: Callable[[str], bool] = lambda _: False
        self.on_news: Callable[[Observation], None] = lambda _: None

    def of(self, manifest: Manifest) -> Observation:
        if manifest.id not in self.current:
            patterns = manifest.spec.get("metrics", {}).get("patterns", {})
            metrics = MetricLog(self._context.run_folder(manifest.id))
            self.current[manifest.id] = Observation(
                manifest.id, len(manifest.attempts), patterns, metrics
            )
        return self.current[manifest.id]

    async def follow(self, manifest: Manifest, member: Member, ended: asyncio.Event) -> None:
        seen, search_at = self.of(manifest), time.monotonic() + _INTERVAL
        exchanging = self._context.spawn(self._exchange(manifest, seen, member))
        try:
            while not await set_within(
                ended, _EAGER_INTERVAL if self.is_eager(manifest.id) else _INTERVAL
            ):
                began = time.monotonic()
                with suppress(*NODE_FAULTS):
                    await self.look(seen, member, search=began >= search_at, ended=False)
                if began >= search_at:
                    search_at = began + max(_SEARCH_EVERY, 50 * (time.monotonic() - began))
        finally:
            exchanging.cancel()

    async def look(self, seen: Observation, member: Member, search: bool, ended: bool) -> None:
        folder, more = member.facts.work.attempt(seen.job, seen.number), True
        while more:
            cursor = Cursor(**seen.metrics.state.cursor)
            if cursor.attempt != seen.number:
                cursor = replace(cursor, attempt=seen.number, log=0, file=0)
            patterns = {
                name: text for name, text in seen.patterns.items() if name not in seen.too_slow
            }
            found = await member.call(harvest, folder, cursor, patterns, search, ended)
            seen.usage = found.usage or seen.usage
            seen.unreadable = seen.unreadable + found.unreadable
            seen.too_slow.update(found.too_slow)
            seen.metrics.add(found.points, asdict(found.cursor))
            self.on_news(seen)
            more, search = found.more, False

    async def _exchange(self, manifest: Manifest, seen: Observation, member: Member) -> None:
        while manifest.tracking:
            await asyncio.sleep(_EXCHANGE_EVERY)
            before = seen.metrics.state.size
            await self._trackers.exchange(seen.job, manifest.tracking, seen.metrics)
            if seen.metrics.state.size != before:
                with suppress(*NODE_FAULTS):
                    await member.call(
                        member.facts.work.attempt(seen.job, seen.number).sign_of_life.touch
                    )
