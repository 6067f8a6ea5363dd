"""What a node reports about its running tasks, in one batch."""

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from fetchml_ray.protocol.launch import Outcome

Point = tuple[str, float, int | None]
"""A metric's name, value and step."""
MAX_PROBLEMS = 10
"""The most notices that a job gets about values that were not recorded."""


class Tool(str, Enum):
    """A tool whose files hold metrics. Those that are found together are read in this order."""

    TENSORBOARD = "TensorBoard"
    WANDB = "wandb"
    LIGHTNING = "Lightning"
    TRAINER = "Trainer"


@dataclass(frozen=True)
class Cursor:
    """How far each source of a job's metrics has been read."""

    attempt: int = 0
    log: int = 0
    file: int = 0
    events: dict[str, int] = field(default_factory=dict)
    """By path, how far release 0.1.0 had read the event files of a job that outlasts an upgrade."""
    file_start: int | None = None
    file_end: int | None = None
    """Checksums of both ends of what was read of the metrics file."""
    journal: int = 0
    """An offset in the node's journal of what tools have logged."""
    units: dict[str, str] = field(default_factory=dict)
    """By name, the unit of the first value in the log or the metrics file."""
    histories: list[int] = field(default_factory=list)
    """The ids of the rows with which the last few Trainer's states ended."""
    earlier_histories: list[int] = field(default_factory=list)
    """Those of earlier attempts. A Trainer that resumes repeats its history up to one of them."""

    def for_attempt(self, number: int) -> "Cursor":
        """Returns the cursor with which that attempt is read."""
        if number == self.attempt:
            return self
        return Cursor(
            number, units=self.units, histories=self.histories, earlier_histories=self.histories
        )


@dataclass
class Logged:
    """Points that a tool logged in its own files."""

    tool: Tool
    run: str
    """The folder of the tool's run."""
    points: list[Point]


@dataclass
class Readings:
    """The metrics and the usage that were found after a cursor."""

    cursor: Cursor
    points: list[Point] = field(default_factory=list)
    """From the log and the metrics file."""
    more: bool = False
    usage: dict[str, Any] = field(default_factory=dict)
    too_slow: list[str] = field(default_factory=list)
    """Patterns that took too long to match."""
    unreadable: int = 0
    """Lines of the metrics file that held no JSON object."""
    logged: list[Logged] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """Notices about what was not recorded. A job gets only the first one with each key."""


@dataclass(frozen=True)
class TaskQuery:
    """What the driver has of a task so far. An answer that is lost costs nothing."""

    folder: Path
    cursor: Cursor
    patterns: dict[str, str]
    search: bool
    """Whether to look for tools' new files, which takes a walk through the job's folders."""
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
