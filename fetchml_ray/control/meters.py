"""What the driver counts since it started, and the name, type and meaning of every metric."""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

Values = dict[tuple[str, ...], float]
"""By the values of a metric's labels."""


class Kind(NamedTuple):
    type: str
    meaning: str
    labels: tuple[str, ...] = ()


PREFIX = "fetchml_"
EXECUTION = "execution_seconds"
BUCKETS = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)
CATALOGUE = {
    "tasks_processed": Kind("counter", "Jobs that reached a final state.", ("state",)),
    "tasks_failed": Kind("counter", "Jobs that failed."),
    "tasks_active": Kind("gauge", "Jobs that hold a slot."),
    "tasks_queued": Kind("gauge", "Jobs that wait."),
    EXECUTION: Kind("histogram", "How long attempts ran."),
    "transfer_bytes": Kind("counter", "Bytes moved between the head and nodes.", ("direction",)),
    "transfer_seconds": Kind("counter", "Time spent moving them.", ("direction",)),
    "prewarm_hits": Kind("counter", "A node already had what a job needed.", ("kind",)),
    "prewarm_misses": Kind("counter", "A job had to wait for a build.", ("kind",)),
    "prewarm_builds": Kind("counter", "Builds, each shared by the jobs that missed.", ("kind",)),
    "prewarm_seconds": Kind("counter", "Time spent on builds.", ("kind",)),
    "cpus": Kind("gauge", "CPUs in total.", ("node",)),
    "cpus_free": Kind("gauge", "CPUs that no job holds.", ("node",)),
    "gpu_slots": Kind("gauge", "Slots of a GPU in total.", ("node", "gpu")),
    "gpu_slots_free": Kind("gauge", "Slots of a GPU that no job holds.", ("node", "gpu")),
    "slot_requests": Kind("counter", "Slots asked of Ray."),
    "slot_waits": Kind("counter", "Starts that waited over a second for room."),
    "slot_timeouts": Kind("counter", "Slots that Ray did not grant in time."),
    "slot_wait_seconds": Kind("counter", "Time that jobs waited for room."),
    "concurrency_limit": Kind("gauge", "`max_running`, or else how many one-CPU jobs fit."),
}
_KNOWN_LABELS = {
    "state": ("succeeded", "failed", "cancelled"),
    "direction": ("to_node", "to_head"),
    "kind": ("environment", "snapshot"),
}


class Meters:
    def __init__(self) -> None:
        self.totals: defaultdict[str, Values] = defaultdict(dict)
        self.executions = [0] * (len(BUCKETS) + 1)
        self.execution_seconds = 0.0
        self.unexported: deque[float] = deque(maxlen=10_000)
        # A counter that is absent until its first event would hide that event from `rate()`.
        for name, kind in CATALOGUE.items():
            if kind.type == "counter":
                keys = (
                    [(value,) for value in _KNOWN_LABELS[kind.labels[0]]] if kind.labels else [()]
                )
                self.totals[name] = dict.fromkeys(keys, 0)

    def add(self, name: str, amount: float = 1, /, **labels: str) -> None:
        key = tuple(labels[label] for label in CATALOGUE[name].labels)
        self.totals[name][key] = self.totals[name].get(key, 0) + amount

    def ran_for(self, seconds: float) -> None:
        self.executions[bisect_left(BUCKETS, seconds)] += 1
        self.execution_seconds += seconds
        self.unexported.append(seconds)

    @contextmanager
    def timing(self, name: str, /, **labels: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add(name, time.monotonic() - start, **labels)
