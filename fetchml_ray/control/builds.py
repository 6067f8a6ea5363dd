"""Builds and transfers that several jobs need: one of each per node, for as long as one needs it."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from fetchml_ray.agent.build.folder import BuildFolder, BuildKilled
from fetchml_ray.control.cluster import NODE_FAULTS
from fetchml_ray.control.context import Context
from fetchml_ray.control.nodes import Member

_TRIES = 3

T = TypeVar("T")
Make = Callable[[BuildFolder], Awaitable[T]]


@dataclass(frozen=True)
class Waiter:
    job: str
    write: Callable[[bytes], None] = lambda _: None
    """Takes the build's output."""
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass
class _Build:
    member: Member
    shop: BuildFolder
    task: asyncio.Task[Any] | None = None
    waiters: int = 0
    begun: bool = False


class Builds:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._running: dict[Hashable, _Build] = {}
        self._busy: defaultdict[str, int] = defaultdict(int)

    async def share(self, key: Hashable, member: Member, make: Make[T], waiter: Waiter) -> T:
        """Joins the build with this key, or starts it."""
        if key not in self._running:
            build = _Build(
                member,
                BuildFolder(member.facts.work, os.urandom(6).hex(), waiter.job, waiter.secrets),
            )
            build.task = self._context.spawn(self._run(build, make))
            self._running[key] = build
        build = self._running[key]
        assert build.task
        build.waiters += 1
        try:
            copied = 0
            while True:
                done = bool((await asyncio.wait([build.task], timeout=0.25))[0])
                if build.begun:
                    size, output = await build.member.call(build.shop.output, copied)
                    copied += size
                    waiter.write(output)
                if done:
                    break
        finally:
            build.waiters -= 1
            if not build.waiters:
                del self._running[key]
                self._context.spawn(self._close(build))
        if isinstance(result := build.task.result(), Exception):
            raise result
        return cast(T, result)

    async def _run(self, build: _Build, make: Make[T]) -> T | Exception:
        node = build.member.name
        while self._busy[node] >= self._context.settings.max_builds:
            await asyncio.sleep(0.05)
        self._busy[node] += 1
        build.begun = True
        try:
            await build.member.call(build.shop.open)
            for _ in range(_TRIES - 1):
                try:
                    return await make(build.shop)
                except BuildKilled:
                    if not build.waiters:
                        raise
            return await make(build.shop)
        except Exception as error:
            # It is for the waiting jobs to fail, and not for the driver.
            return error
        finally:
            self._busy[node] -= 1

    async def _close(self, build: _Build) -> None:
        assert build.task
        with suppress(*NODE_FAULTS):
            if not build.begun:
                build.task.cancel()
                return
            while not build.task.done():
                await build.member.call(build.shop.drop)
                await asyncio.wait([build.task], timeout=1)
            await build.member.call(build.shop.close)
