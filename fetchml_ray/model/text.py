"""Making a job's output fit to be quoted."""

import re

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without what a terminal would obey, and without bytes that are not text."""
    return _ESCAPES.sub("", text.encode(errors="replace").decode())


def last_lines(data: bytes, count: int = 15) -> str:
    """The end of a log as a terminal would have left it: a progress bar shows its last state."""
    lines = data.decode(errors="replace").rstrip().split("\n")[-count:]
    return "\n".join(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
