"""A queue of 100,000 jobs against one of 10,000."""

from collections.abc import Iterator

import psutil

from benchmarks.measuring import Figure, medians, new_lab, ratio
from fetchml_ray.system.units import MB
from tests.lab import Lab
from tests.scheduling.world import World, node

SIZES = (10_000, 100_000)


def decision(waiting: int) -> float:
    """One job ends, and the state machine picks and starts the next."""
    world = World(node("a", cpus=2))
    for number in range(waiting):
        world.submit(str(number), user=f"user{number % 5}", priority=number % 3)
    return medians(300, lambda: world.finish(next(iter(world.running))))[0]


def commands(lab: Lab) -> list[float]:
    return medians(30, lambda: lab.submit("true")) + medians(9, lambda: lab.cli("ls"))


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        lab.cli("drain")
        times = []
        for size in SIZES:
            while lab.client.status()["jobs"]["queued"] < size:
                lab.client.submit_many(
                    lab.spec(["echo", "{n}"], params={"n": n}) for n in range(10_000)
                )
            times.append(commands(lab))
        memory = psutil.Process(lab.client.status()["driver_pid"]).memory_info().rss
        lab.cli("down")
    yield Figure("MB of driver memory (RSS) with 100,000 queued", memory / MB, at_most=500)
    for name, short, long in zip(("a submit", "`fetchml ls`"), *times, strict=True):
        yield ratio(f"{name}, 100,000 queued over 10,000", long, short, at_most=2)
    short, long = map(decision, SIZES)
    yield ratio("a scheduling decision, 100,000 queued over 10,000", long, short, at_most=2)
