"""The driver's metrics through Ray's own export, where their names start with `ray_`."""

from collections.abc import Iterable
from typing import Any

from ray.util import metrics

from fetchml_ray.control.meters import BUCKETS, CATALOGUE, EXECUTION, PREFIX, Values


class Export:
    def __init__(self) -> None:
        self._sent: dict[tuple[str, ...], float] = {}
        self._metrics: dict[str, Any] = {
            name: (metrics.Counter if kind.type == "counter" else metrics.Gauge)(
                PREFIX + name, kind.meaning, kind.labels
            )
            for name, kind in CATALOGUE.items()
            if name != EXECUTION
        }
        self._executions = metrics.Histogram(
            PREFIX + EXECUTION, CATALOGUE[EXECUTION].meaning, list(BUCKETS)
        )

    def send(self, values: dict[str, Values], executions: Iterable[float]) -> None:
        for name, series in values.items():
            kind = CATALOGUE[name]
            for key, value in series.items():
                tags = dict(zip(kind.labels, key, strict=True))
                if kind.type == "gauge":
                    self._metrics[name].set(value, tags)
                elif (added := value - self._sent.get((name, *key), 0)) > 0:
                    self._metrics[name].inc(added, tags)
                    self._sent[(name, *key)] = value
        for seconds in executions:
            self._executions.observe(seconds)
