"""Reading a task's metrics from its log and files, a bounded piece at a time."""

import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import replace

import regex

from fetchml_ray.agent.attempt.outputs import in_job, list_outputs
from fetchml_ray.agent.attempt.tfevents import scalars
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.report import Cursor, Readings
from fetchml_ray.system.files import read_range
from fetchml_ray.system.scan import FILE, read_beneath
from fetchml_ray.system.text import COLOURS
from fetchml_ray.system.units import MB

_PIECE = 2 * MB
_FILE_PIECE = MB // 8
"""Nearly every byte of the metrics file is a point, and the driver stores a piece in one go."""
_MAX_MATCHES = 5000
"""Of one pattern in one piece. Past that the log is a flood, and its last values stand for it."""
_PATTERN_TIMEOUT_S = 2
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?\b(nan|inf)\b", re.IGNORECASE)


def read_metrics(
    folder: AttemptFolder, cursor: Cursor, patterns: dict[str, str], search: bool, ended: bool
) -> Readings:
    """`search` looks for new event files, which takes a walk through the job's folders."""
    found = Readings(cursor)
    if patterns:
        text, used = _whole_lines(found, read_range(folder.log, cursor.log, _PIECE), _PIECE, ended)
        found.cursor = replace(found.cursor, log=cursor.log + used)
        _match(found, COLOURS.sub("", text), patterns)
    with suppress(OSError):
        text, used = _whole_lines(
            found,
            read_beneath(folder.job, "metrics.jsonl", cursor.file, _FILE_PIECE)[0],
            _FILE_PIECE,
            ended,
        )
        found.cursor = replace(found.cursor, file=cursor.file + used)
        for line in filter(str.strip, text.split("\n")):
            _parse(found, line)
    _read_events(found, folder, search)
    with suppress(OSError, ValueError):
        found.usage = json.loads(folder.usage.read_bytes())
    return found


def _whole_lines(found: Readings, data: bytes, asked: int, ended: bool) -> tuple[str, int]:
    full = len(data) == asked
    found.more |= full
    if full or not ended:
        data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or data * full
    return data.decode(errors="replace").replace("\r", "\n"), len(data)


def _match(found: Readings, text: str, patterns: dict[str, str]) -> None:
    for name, source in patterns.items():
        pattern = regex.compile(source, regex.MULTILINE)
        group = 2 if pattern.groupindex.get("step") == 1 else 1
        try:
            # Unlike `re`, this lets other threads run, and gives up on a pattern that backtracks.
            matches = deque(
                pattern.finditer(text, concurrent=True, timeout=_PATTERN_TIMEOUT_S), _MAX_MATCHES
            )
        except TimeoutError:
            found.too_slow.append(name)
            continue
        for match in matches:
            step = match.groupdict().get("step") or ""
            with suppress(ValueError):
                if number := _NUMBER.search(match[group] or ""):
                    found.points.append(
                        (name, float(number[0]), int(step) if step.isdigit() else None)
                    )


def _parse(found: Readings, line: str) -> None:
    try:
        values = dict(json.loads(line))
        step = values.pop("step", None)
        found.points += [
            (str(name), float(value), None if step is None else int(step))
            for name, value in values.items()
            if isinstance(value, int | float)
        ]
    except (ValueError, TypeError, OverflowError, RecursionError):
        found.unreadable += 1


def _read_events(found: Readings, folder: AttemptFolder, search: bool) -> None:
    offsets = dict(found.cursor.events)
    with suppress(OSError):
        for path, output in list_outputs(folder, ended=False).found.items() if search else ():
            if output.kind == FILE and "tfevents" in path.rpartition("/")[2]:
                offsets.setdefault(path, 0)
    for path, offset in sorted(offsets.items()):
        if len(found.points) > 10 * _MAX_MATCHES:
            found.more = True
            break
        with suppress(OSError):
            data, _ = read_beneath(folder.job, in_job(path), offset, _PIECE)
            points, used = scalars(data)
            found.points += points
            found.more |= len(data) == _PIECE
            offsets[path] += used
    found.cursor = replace(found.cursor, events=offsets)
