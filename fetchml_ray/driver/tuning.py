"""Python's settings for the driver's process."""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread

_THREADS = 256


def tune_process() -> None:
    """Call it on the event loop, once the driver's modules are imported."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
    # A large submit makes millions of objects, and by default each 700 set off a collection.
    gc.freeze()
    gc.set_threshold(200_000)
    # While the loop is busy, a request's thread waits this long after each system call.
    sys.setswitchinterval(0.001)
