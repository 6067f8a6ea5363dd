"""Timing, and one line of the report."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from fetchml_ray.system.units import MB
from tests.lab import Lab


class Figure(NamedTuple):
    what: str
    value: float
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        over = self.at_most is not None and self.value > self.at_most
        return over or (self.at_least is not None and self.value < self.at_least)

    def __str__(self) -> str:
        target = f"at most {self.at_most}" if self.at_most else f"at least {self.at_least}"
        verdict = f" ({target}: {'MISSED' if self.missed else 'met'})"
        verdict *= bool(self.at_most or self.at_least)
        return f"{self.what}: {self.value:.4g}{verdict}  {self.detail}".rstrip()


def ratio(what: str, ours: float, theirs: float, unit: str = "s", **target: float) -> Figure:
    return Figure(what, ours / theirs, f"{ours:.3g} against {theirs:.3g} {unit}", **target)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(times: int, *works: Callable[[], object]) -> list[float]:
    """Takes turns between them, so that a busy moment hits all alike."""
    rounds = [[seconds(work) for work in works] for _ in range(times)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def growth(processes: list[psutil.Process], work: Callable[[], object]) -> list[float]:
    """The most MB that each process had above its start while the work went on."""
    sizes: list[list[int]] = [[] for _ in processes]

    def sample() -> None:
        for process, own in zip(processes, sizes, strict=True):
            with suppress(psutil.Error):
                own.append(process.memory_info().rss)

    sample()
    with ThreadPoolExecutor() as pool:
        done = pool.submit(work)
        while wait([done], 0.05).not_done:
            sample()
        done.result()
    return [(max(own) - own[0]) / MB for own in sizes if own]


@contextmanager
def new_lab(cpus: int = 2, **variables: Any) -> Iterator[Lab]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        Lab(Path(folder), variables) as lab,
    ):
        yield lab.up("--cpus", cpus)
