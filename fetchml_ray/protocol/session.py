"""What passes between a user and a command that they run inside a job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Terminal:
    rows: int
    columns: int
    name: str = "xterm"
    """For TERM."""


@dataclass(frozen=True)
class Output:
    chunks: list[tuple[int, bytes]]
    """Each with 1 for standard output, or 2 for standard error."""
    exit_code: int | None
    """Set once no more chunks follow."""
