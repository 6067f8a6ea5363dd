"""Reading a task's metrics from its log and files, a bounded piece at a time."""

import json
import re
from contextlib import suppress
from dataclasses import replace

import regex

from fetchml_ray.agent.attempt.tfevents import scalars
from fetchml_ray.agent.outputs.scan import in_job, scan_outputs
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.report import Readings, TaskQuery
from fetchml_ray.system.files import read_range
from fetchml_ray.system.scan import FILE, read_beneath
from fetchml_ray.system.text import COLOURS
from fetchml_ray.system.units import MB

_PIECE = 2 * MB
_FILE_PIECE = MB // 8
"""Nearly every byte of the metrics file is a point, and the driver stores a piece in one go."""
_MAX_MATCHES = 5000
"""About the most of one pattern in one report."""
_PATTERN_TIMEOUT_S = 2
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?\b(nan|inf)\b", re.IGNORECASE)
_WITH_COMMAS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?(?!\d|,\d|\.\d)")


def read_metrics(folder: AttemptFolder, query: TaskQuery, ended: bool) -> Readings:
    cursor, search = query.cursor, query.search or ended
    found = Readings(cursor)
    if query.patterns:
        _read_log(found, folder, query, ended)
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


def _read_log(found: Readings, folder: AttemptFolder, query: TaskQuery, ended: bool) -> None:
    """Where matches are dense it reads less at a time, so that no report grows large."""
    offset = found.cursor.log
    data = read_range(folder.log, offset, _PIECE)
    text, used = _whole_lines(found, data, _PIECE, ended)
    matches = _match(found, text, query.patterns)
    most = max(map(len, matches.values()), default=0)
    dense = most > _MAX_MATCHES and query.every_point
    if dense and (size := data.find(b"\n", used * _MAX_MATCHES // most, used) + 1):
        text, used = _whole_lines(found, data[:size], size, ended)
        matches = _match(found, text, {name: query.patterns[name] for name in matches})
    found.cursor = replace(found.cursor, log=offset + used)
    for name, some in matches.items():
        for match in some if query.every_point else some[-1:]:
            step = match.groupdict().get("step") or ""
            with suppress(ValueError):
                found.points.append((name, _value(match), int(step) if step.isdigit() else None))


def _match(
    found: Readings, text: str, patterns: dict[str, str]
) -> dict[str, list[regex.Match[str]]]:
    text, matches = COLOURS.sub("", text), {}
    for name, source in patterns.items():
        try:
            # Unlike `re`, this lets other threads run, and gives up on a pattern that backtracks.
            pattern = regex.compile(source, regex.MULTILINE)
            matches[name] = list(
                pattern.finditer(text, concurrent=True, timeout=_PATTERN_TIMEOUT_S)
            )
        except TimeoutError:
            found.too_slow.append(name)
    return matches


def _value(match: regex.Match[str]) -> float:
    """The first number in the pattern's group. Raises ValueError if there is none."""
    group = 2 if match.re.groupindex.get("step") == 1 else 1
    if not (number := _NUMBER.search(match[group] or "")):
        raise ValueError
    # A pattern like `([\d.]+)` stops at the comma of 1,234.5, unless it goes on to match that itself.
    end = len(match.string) if match.end(group) == match.end() else match.end(group)
    grouped = _WITH_COMMAS.match(match.string, match.start(group) + number.start(), end)
    return float((grouped or number)[0].replace(",", ""))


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


def _series(path: str, tag: str) -> str:
    """Keras writes the same tags under `train/` and `validation/`."""
    from_keras = path.split("/")[-2] == "validation" and tag.startswith("epoch_")
    return f"validation/{tag}" if from_keras else tag


def _read_events(found: Readings, folder: AttemptFolder, search: bool) -> None:
    """`search` looks for new event files, which takes a walk through the job's folders."""
    offsets = dict(found.cursor.events)
    with suppress(OSError):
        for path, output in scan_outputs(folder, ended=False).found.items() if search else ():
            if output.kind == FILE and "tfevents" in path.rpartition("/")[2]:
                offsets.setdefault(path, 0)
    for path, offset in sorted(offsets.items()):
        if len(found.points) > 10 * _MAX_MATCHES:
            found.more = True
            break
        with suppress(OSError):
            data, _ = read_beneath(folder.job, in_job(path), offset, _PIECE)
            points, used = scalars(data)
            found.points += [(_series(path, tag), value, step) for tag, value, step in points]
            found.more |= len(data) == _PIECE
            offsets[path] += used
    found.cursor = replace(found.cursor, events=offsets)
