"""An event loop whose clock jumps to the next timer, and that runs threads' work in line."""

import asyncio
import os
import selectors
import time
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from unittest import mock

from anyio._backends._asyncio import AsyncIOBackend


class Inline(Executor):
    def submit(self, function, /, *args, **kwargs):
        future = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        # Each turn takes a moment, so that a loop that never sleeps still reaches a time limit.
        self.now += timeout + 1e-5
        return []


class _Loop(asyncio.SelectorEventLoop):
    def time(self):
        return self._selector.now

    def run_in_executor(self, executor, function, *args):
        return asyncio.wrap_future(Inline().submit(function, *args), loop=self)


async def _in_line(function, args, **_):
    await asyncio.sleep(0)
    return function(*args)


def run(main, chance):
    """Runs the coroutine on virtual time. Ids and other random bytes come from `chance`."""
    loop, start = _Loop(_Selector()), time.time()
    with ExitStack() as patches:
        for target, name, value in (
            (time, "time", lambda: start + loop.time()),
            (time, "time_ns", lambda: int((start + loop.time()) * 1e9)),
            (os, "urandom", chance.randbytes),
            (os, "fsync", lambda _: None),
            (AsyncIOBackend, "run_sync_in_worker_thread", _in_line),
        ):
            patches.enter_context(mock.patch.object(target, name, value))
        try:
            return loop.run_until_complete(main)
        finally:
            while left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(left, timeout=1))
            loop.close()
