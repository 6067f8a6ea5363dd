"""Cancelling 18,000 waiting jobs, while another user goes on asking."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.measuring import Figure, new_lab, ratio, seconds
from fetchml_ray.client.client import Client
from fetchml_ray.client.connection import Connection, user_name
from tests.lab import Lab

SMALL, LARGE = 2_000, 18_000


def cancel(lab: Lab, count: int) -> tuple[float, list[float]]:
    """Returns the seconds until all are final, and how long each other request took meanwhile."""
    jobs = lab.client.submit_many(lab.spec(["echo", "{n}"], params={"n": n}) for n in range(count))
    other, own = Client(Connection(lab.home, None)), lab.submit("true", queue="other")
    requests = (
        other.status,
        lambda: other.jobs(limit=20),
        lambda: other.get_job(own.id).manifest(),
        lambda: other.submit(lab.spec("true", queue="other")),
    )

    def cancel_all() -> None:
        lab.client.connection.post("cancel", ids=[job.id for job in jobs], user=user_name())
        while lab.client.jobs("queued", queue="default", limit=1):
            time.sleep(0.1)

    waits: list[float] = []
    with ThreadPoolExecutor() as pool:
        cancelling = pool.submit(seconds, cancel_all)
        while not cancelling.done():
            waits += map(seconds, requests)
            time.sleep(0.05)
    return cancelling.result(), waits


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        lab.configure(queues={"default": {}, "other": {}})
        lab.cli("drain")
        (short, _), (long, waits) = cancel(lab, SMALL), cancel(lab, LARGE)
        lab.cli("down")
    detail = f"median {median(waits):.3f} of {len(waits)}, in the {long:.0f} s that 18,000 took"
    yield Figure("seconds that the slowest other request took", max(waits), detail, at_most=0.5)
    yield ratio(
        "time for each job, 18,000 over 2,000",
        1000 * long / LARGE,
        1000 * short / SMALL,
        "ms",
        at_most=1.5,
    )
