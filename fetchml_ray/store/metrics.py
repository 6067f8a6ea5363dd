"""A job's metrics in its run folder: every point in one file, and where reading stands in another.

The second says how much of the first counts, so a crash between the two writes doubles no point.
"""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from fetchml_ray.model.manifest import Stored
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system.files import size_of, write_whole
from fetchml_ray.system.text import cell

MAX_NAMES = 1000
MAX_POINTS = 1_000_000
"""Past this, only each metric's last value is kept up to date."""


class Reading(NamedTuple):
    name: str
    step: int
    value: float | None
    """None stands for NaN and the infinities, which JSON lacks."""
    at: float


class _State(Stored):
    format_version: int = 1
    size: int = 0
    latest: dict[str, float | None] = {}
    counts: dict[str, int] = {}
    cursor: dict[str, Any] = {}
    sent: int = 0
    """How much of the points' file the tracker has."""
    from_tracker: dict[str, tuple[int, int]] = {}
    """For the names that the script logs to its tracker itself, the last step and time seen."""
    rebuilt: bool = False
    """The cursor was lost, so points may have been read twice."""


class MetricLog:
    def __init__(self, run: RunFolder) -> None:
        self._points, self._file = run.path / "metrics.jsonl", run.path / "metrics-state.json"
        try:
            self.state = _State.model_validate(json.loads(self._file.read_bytes()))
        except FileNotFoundError:
            self.state = _State()
        except ValueError:  # The file is not synced, so a power cut can leave it empty.
            self._rebuild_state()

    def _rebuild_state(self) -> None:
        """Counts the points up to the first that cannot be read."""
        state = self.state = _State(size=size_of(self._points), rebuilt=True)
        whole = 0
        with suppress(ValueError, TypeError):
            for reading, end in self.read():
                state.counts[reading.name] = state.counts.get(reading.name, 0) + 1
                state.latest[reading.name], whole = reading.value, end
        state.size = whole

    def add(
        self, points: list[tuple[str, float, int | None]], cursor: dict[str, Any] | None = None
    ) -> None:
        """A point with no step gets its number among those of its name, from 1."""
        self.state.cursor = cursor or self.state.cursor
        state, readings, at = self.state, [], round(time.time(), 3)
        room = MAX_POINTS - sum(state.counts.values())
        for given, value, step in points:
            name = given if given in state.counts else cell(given)[:200]
            if name and (name in state.counts or len(state.counts) < MAX_NAMES):
                count = state.counts[name] = state.counts.get(name, 0) + 1
                state.latest[name] = value if math.isfinite(value) else None
                readings.append(
                    Reading(name, count if step is None else step, state.latest[name], at)
                )
        if readings:
            with os.fdopen(os.open(self._points, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as stream:
                stream.seek(state.size)
                stream.writelines(
                    json.dumps(each._asdict()).encode() + b"\n" for each in readings[: max(0, room)]
                )
                state.size = stream.truncate()
            self.save()

    def save(self) -> None:
        # The cursor names files, and unlike pydantic's encoder this one takes names that are not UTF-8.
        write_whole(self._file, json.dumps(self.state.model_dump()), durable=False)

    def read(self, offset: int = 0) -> Iterator[tuple[Reading, int]]:
        """Each reading, with the offset that follows it."""
        if offset >= self.state.size:
            return
        with self._points.open("rb") as stream:
            stream.seek(offset)
            while offset < self.state.size and (line := stream.readline()):
                offset += len(line)
                yield Reading(**json.loads(line)), offset

    def history(
        self, most: int, only: str | None = None
    ) -> dict[str, list[tuple[int, float | None]]]:
        """Steps and values by name, evenly thinned to about `most` each. The last is always there."""
        strides = {
            name: -(-count // most)
            for name, count in self.state.counts.items()
            if only in (None, name)
        }
        series: dict[str, list[tuple[int, float | None]]] = {name: [] for name in strides}
        seen = dict.fromkeys(strides, 0)
        for reading, _ in self.read():
            if (name := reading.name) in series:
                seen[name] += 1
                if (self.state.counts[name] - seen[name]) % strides[name] == 0:
                    series[name].append((reading.step, reading.value))
        return series
