"""Making users' text fit to be shown."""

import re
from collections.abc import Iterable, Sequence

COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
"""And the other sequences that steer a terminal."""
_ESCAPES = re.compile(COLOURS.pattern + r"|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without what a terminal would obey, and without bytes that are not text."""
    return _ESCAPES.sub("", text.encode(errors="replace").decode())


def last_lines(data: bytes, count: int = 15) -> str:
    """The end of a log as a terminal would have left it: a progress bar shows its last state."""
    lines = data.decode(errors="replace").rstrip().split("\n")[-count:]
    return "\n".join(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)


def redact(text: str, secrets: dict[str, str]) -> str:
    """For quoting a log, where a job may have printed its secrets."""
    for name, value in secrets.items():
        for line in value.splitlines():
            if len(line.strip()) >= 4:
                text = text.replace(line.strip(), f"<{name}>")
    return text


def cell(value: object) -> str:
    text = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return " ".join(printable(text).split())


def text_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None
) -> list[str]:
    """Lines in columns. Given a width, long cells and lines are cut to fit it."""
    cells = [
        [_cut(cell(value), width and 32) for value in row[:-1]] + [cell(row[-1])]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [_cut("  ".join(map(str.ljust, row, widths)).rstrip(), width) for row in cells]


def _cut(text: str, width: int | None) -> str:
    return text if not width or len(text) <= width else text[: width - 1] + "…"
