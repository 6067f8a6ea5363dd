"""Keeping a running job's log, results and metrics up to date in its run folder."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from fetchml_ray.control.cluster import NODE_FAULTS
from fetchml_ray.control.collection import pull_log, pull_outputs
from fetchml_ray.control.context import Context, set_within
from fetchml_ray.control.nodes import Member
from fetchml_ray.control.observing import Observer
from fetchml_ray.model.manifest import Manifest

_LOG_INTERVAL = 0.5


class Mirrors:
    def __init__(self, context: Context, observer: Observer) -> None:
        self._context, self._observer = context, observer
        self._tasks: dict[str, list[asyncio.Task[None]]] = {}
        self._running: dict[str, tuple[int, Member]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @contextmanager
    def following(self, manifest: Manifest, member: Member | None) -> Iterator[None]:
        job, number, ended = manifest.id, len(manifest.attempts), asyncio.Event()
        if member:
            self._running[job] = (number, member)
            loops = (
                self._follow_log(job, number, member, ended),
                self._follow_outputs(job, ended),
                self._observer.follow(manifest, member, ended),
            )
            self._tasks[job] = [self._context.spawn(loop) for loop in loops]
        try:
            yield
        finally:
            self._running.pop(job, None)
            ended.set()

    async def quiet(self, job: str) -> None:
        """Waits until nothing more is written for an attempt that has ended."""
        if tasks := self._tasks.pop(job, None):
            await asyncio.wait(tasks)
        async with self._locks.setdefault(job, asyncio.Lock()):
            pass

    async def sync(self, job: str) -> None:
        async with self._locks.setdefault(job, asyncio.Lock()):
            if job in self._running:
                number, member = self._running[job]
                folder = member.facts.work.attempt(job, number)
                with suppress(*NODE_FAULTS):
                    await pull_outputs(member, folder, self._context.run_folder(job), ended=False)

    async def _follow_outputs(self, job: str, ended: asyncio.Event) -> None:
        while not await set_within(ended, self._context.settings.sync_interval):
            await self.sync(job)

    async def _follow_log(
        self, job: str, number: int, member: Member, ended: asyncio.Event
    ) -> None:
        folder = member.facts.work.attempt(job, number)
        log = self._context.run_folder(job).attempt_log(number)
        while True:
            with suppress(*NODE_FAULTS):
                if await pull_log(member, folder, log):
                    return
            if await set_within(ended, _LOG_INTERVAL):
                return
