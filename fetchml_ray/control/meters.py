"""What the driver counts, since it started."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

Labels = tuple[tuple[str, str], ...]


class Meters:
    def __init__(self) -> None:
        self.totals: defaultdict[tuple[str, Labels], float] = defaultdict(float)

    def add(self, name: str, amount: float = 1, /, **labels: str) -> None:
        self.totals[name, tuple(labels.items())] += amount

    @contextmanager
    def timing(self, name: str, /, **labels: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add(name, time.monotonic() - start, **labels)
