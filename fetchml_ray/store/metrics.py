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
_PADDING = 512
"""The state's file is filled with spaces to a multiple of this, so that its size seldom changes."""
_WRITTEN_AT_ONCE = 4096
"""A process that is killed has written all of one page, or none of it."""


class Reading(NamedTuple):
    name: str
    step: int
    value: float | None
    """None stands for NaN and the infinities, which JSON lacks."""
    at: float


def _line(name: str, step: int, value: float | None, at: float) -> str:
    """A reading as JSON, in a third of the time that `json.dumps` takes."""
    number = "null" if value is None else value
    return f'{{"name": {json.dumps(name)}, "step": {step}, "value": {number}, "at": {at}}}\n'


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
        state, lines, at = self.state, [], round(time.time(), 3)
        counts, latest = state.counts, state.latest
        room = MAX_POINTS - sum(counts.values())
        for given, value, step in points:
            name = given if given in counts else cell(given)[:200]
            if name and (name in counts or len(counts) < MAX_NAMES):
                count = counts[name] = counts.get(name, 0) + 1
                latest[name] = value if math.isfinite(value) else None
                lines.append(_line(name, count if step is None else step, latest[name], at))
        if lines:
            with os.fdopen(os.open(self._points, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as stream:
                if stream.seek(0, os.SEEK_END) != state.size:
                    stream.truncate(stream.seek(state.size))
                written = stream.write("".join(lines[: max(0, room)]).encode())
            state.size += written
            self.save()

    def save(self) -> None:
        # The cursor names files, and unlike pydantic's encoder this one takes names that are not UTF-8.
        data = json.dumps(self.state.model_dump()).encode()
        data = data.ljust(len(data) + -len(data) % _PADDING)
        # Replacing a file costs ten times as much, and on ext4 a write to the disk each time.
        with suppress(FileNotFoundError), self._file.open("r+b", buffering=0) as stream:
            old = os.fstat(stream.fileno())
            # A backup holds the file still by giving it a second name.
            if old.st_nlink == 1 and len(data) == old.st_size <= _WRITTEN_AT_ONCE:
                stream.write(data)
                return
        write_whole(self._file, data, durable=False)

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
