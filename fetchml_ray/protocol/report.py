"""What a node reports about its running tasks, in one batch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fetchml_ray.protocol.launch import Outcome

Point = tuple[str, float, int | None]
"""A metric's name, value and step."""


@dataclass(frozen=True)
class Cursor:
    """How far each source of a job's metrics has been read."""

    attempt: int = 0
    log: int = 0
    file: int = 0
    events: dict[str, int] = field(default_factory=dict)
    """By path. Unlike the log and the metrics file, these last from one attempt to the next."""


@dataclass
class Readings:
    """The metrics and the usage that were found after a cursor."""

    cursor: Cursor
    points: list[Point] = field(default_factory=list)
    more: bool = False
    usage: dict[str, Any] = field(default_factory=dict)
    too_slow: list[str] = field(default_factory=list)
    """Patterns that took too long to match."""
    unreadable: int = 0
    """Lines of the metrics file that held no JSON object."""


@dataclass(frozen=True)
class TaskQuery:
    """What the driver has of a task so far. An answer that is lost costs nothing."""

    folder: Path
    cursor: Cursor
    patterns: dict[str, str]
    search: bool
    """Whether to look for new event files, which takes a walk through the job's folders."""
    log_offset: int | None
    """None if the driver needs nothing of the log."""
    link_log_to: Path | None = None
    """On the head, a second name for the log, which makes copying it needless."""
    every_point: bool = True
    """False once the driver keeps only each metric's last value."""


@dataclass
class TaskReport:
    keeper_gone: bool
    outcome: Outcome | None = None
    """What the keeper left, if it is gone."""
    readings: Readings | None = None
    """None if they are still being read, or could not be."""
    log: bytes = b""
    more_log: bool = False
    log_linked: bool = False
    seconds: float = 0
    """How long the reading took."""
    error: str | None = None
    """What went wrong with reading this one task."""


@dataclass
class NodeReport:
    tasks: list[TaskReport]
    """In the order of the queries."""
    others_ended: bool = False
