"""The real driver, ledger and HTTP server in real time, with 250 simulated nodes and 50 clients.

`python -m benchmarks.scale NODES SECONDS` runs it at another size, as for profiling.
"""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import AsyncIterator, Iterator
from itertools import product

from benchmarks.measuring import Figure, ratio
from benchmarks.simulated import training
from benchmarks.simulated.clients import KINDS, USERS
from benchmarks.simulated.nodes import GPUS
from benchmarks.simulated.site import Site, new_site, until
from fetchml_ray.system.units import MB

NODES, RUNNING_PER_NODE, WAITING_PER_NODE = 250, 8, 400
_PARTS = (0.25, 0.5, 1)
"""The cluster grows in these steps, and its driver is killed after each."""
_CHECKED = 100


def measure(nodes: int = NODES, seconds: float = 60) -> Iterator[Figure]:
    loop = asyncio.new_event_loop()
    figures = _measure(nodes, seconds)
    try:
        while figure := loop.run_until_complete(anext(figures, None)):
            yield figure
    finally:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0.1))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


async def _measure(nodes: int, seconds: float) -> AsyncIterator[Figure]:
    async with new_site(workers=2) as site:
        empty_s = await site.restart()
        await site.clients.post("drain")
        await site.clients.work(5, [])
        idle = await site.clients.work(seconds, [])
        await site.clients.post("drain", undo=True)

        added_s = []
        for size in (round(part * nodes) for part in _PARTS):
            await _grow(site, size)
            if size == nodes:
                async for figure in _under_load(site, size, seconds, idle):
                    yield figure
            jobs, took = (await site.clients.get("status"))["jobs"], await site.restart()
            added_s.append((took - empty_s) / (jobs["running"] + jobs["queued"]))
            detail = f"{jobs['running']} running, {jobs['queued']} waiting; {empty_s:.1f} with none"
            yield Figure(f"seconds to restart and adopt, on {size} nodes", took, detail)
        what = "time to adopt each job, the largest cluster over the smallest"
        yield ratio(what, 1000 * added_s[-1], 1000 * added_s[0], "ms", at_most=1.5)
        yield Figure("MB of the driver after that restart", site.driver.memory_info().rss / MB)
        await _check_records(site)
        assert await site.nodes.call("faults") == []


async def _grow(site: Site, nodes: int) -> None:
    """Returns once that many nodes are full, and their share of jobs waits."""
    jobs = (await site.clients.get("status"))["jobs"]
    wanted = nodes * (WAITING_PER_NODE + 2 * GPUS) - jobs["queued"] - jobs["running"]
    for user, kind in product(range(USERS), range(KINDS)):
        await site.clients.submit(user, kind, wanted // USERS // KINDS)
    await site.nodes.call("grow_to", nodes)

    counts: list[int] = []

    async def is_full() -> bool:
        """A few GPUs stay free, since they are kept for large jobs."""
        counts.append(len(await site.nodes.call("running")))
        return len(counts) > 3 and nodes * GPUS * 0.75 < counts[-1] <= counts[-4]

    await until(is_full, 1)


async def _under_load(
    site: Site, nodes: int, seconds: float, idle: dict[str, list[float]]
) -> AsyncIterator[Figure]:
    before = await site.nodes.call("running")
    calls, began, used = await site.nodes.call("counts"), time.monotonic(), site.driver.cpu_times()
    times = await site.clients.work(seconds, random.sample(sorted(before), min(USERS, len(before))))
    took, used_s = time.monotonic() - began, sum(site.driver.cpu_times()[:2]) - sum(used[:2])
    calls, running = await site.nodes.call("counts") - calls, await site.nodes.call("running")
    waiting = (await site.clients.get("status"))["jobs"]["queued"]

    ended = f"{len(before.keys() - running.keys())} ended in {took:.0f} s"
    least = min(len(before), len(running))
    yield Figure("jobs running", least, ended, at_least=nodes * RUNNING_PER_NODE)
    yield Figure("jobs waiting", waiting, at_least=nodes * WAITING_PER_NODE)
    yield Figure("cores used by the driver", used_s / took, at_most=1)
    yield Figure("MB of the driver at its peak (RSS)", _peak(site.driver.pid) / MB, at_most=1024)
    kinds = ", ".join(f"{name} {count / took:.0f}" for name, count in calls.most_common(6))
    yield Figure("calls to nodes a second", calls.total() / took, kinds)
    for command, loaded in times.items():
        both = loaded, idle[command]
        slowest = [1000 * statistics.quantiles(each, n=100)[-1] for each in both]
        figure = ratio(f"99th percentile of {command}, over idle", *slowest, "ms", at_most=5)
        medians = " and ".join(f"{1000 * statistics.median(each):.1f}" for each in both)
        yield figure._replace(detail=f"{figure.detail}; medians {medians}; {len(loaded)} requests")
    lags = []
    for job in random.sample(sorted(running), min(_CHECKED, len(running))):
        news = await site.clients.get(f"jobs/{job}/watch", timeout=0, rank=0)
        stored_s = news["log_bytes"] / training.LINE_BYTES * training.LINE_S
        lags += [time.time() - running[job] - stored_s] * (news["state"] == "running")
    yield Figure("seconds that a log on the head is behind, at most", max(lags))


async def _check_records(site: Site) -> None:
    """Through all restarts, the oldest jobs' logs and metrics have no gap and nothing twice."""
    running = await site.nodes.call("running")
    for job in sorted(running, key=running.get)[:_CHECKED]:
        log = await site.clients.get(f"jobs/{job}/log", rank=0)
        assert log
        assert log == b"".join(map(training.line, range(len(log) // training.LINE_BYTES)))
        history = await site.clients.get(f"jobs/{job}/metrics", points=10_000)
        assert history.keys() == set(training.METRICS)
        for at, series in enumerate(map(history.get, training.METRICS)):
            assert series == [[step, training.points(step)[at][1]] for step in range(len(series))]


def _peak(pid: int) -> int:
    with open(f"/proc/{pid}/status") as lines:  # noqa: PTH123
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024


if __name__ == "__main__":
    for each in measure(int(sys.argv[1]), float(sys.argv[2])):
        print(each, flush=True)
