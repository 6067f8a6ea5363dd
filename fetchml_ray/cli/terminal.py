"""Writing to the terminal. Users' text is never read as markup or as control characters."""

import json
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from fetchml_ray.system.text import printable, text_table

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Id = Annotated[str, typer.Argument(help="An id, or a unique prefix of one.", show_default=False)]
Ids = Annotated[list[str], typer.Argument(help="Ids, or unique prefixes.", show_default=False)]

_CLEAR = "\r\x1b[K"
_COLOURS = {"running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "yellow"}
_last_progress = ("", 0.0)


def say(text: str) -> None:
    end_progress()
    print(f"fetchml: {printable(text)}", file=sys.stderr, flush=True)


def progress(text: str) -> None:
    """One line that is rewritten on a terminal. Elsewhere a step is repeated every 10 seconds."""
    global _last_progress
    step, now = text.partition(":")[0].rstrip("0123456789 of"), time.monotonic()
    if sys.stderr.isatty():
        line = f"fetchml: {printable(text)}"[: shutil.get_terminal_size().columns - 1]
        print(_CLEAR + line, end="", file=sys.stderr, flush=True)
        _last_progress = (step, now)
    elif step != _last_progress[0] or now - _last_progress[1] > 10:
        say(text)
        _last_progress = (step, now)


def end_progress() -> None:
    global _last_progress
    if sys.stderr.isatty() and _last_progress[0]:
        print(_CLEAR, end="", file=sys.stderr, flush=True)
        _last_progress = ("", 0.0)


def show(text: str = "") -> None:
    end_progress()
    print(printable(text), flush=True)


def show_json(value: Any) -> None:
    end_progress()
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], cut: bool = True) -> None:
    end_progress()
    width = shutil.get_terminal_size().columns if cut and sys.stdout.isatty() else None
    first, *lines = text_table(header, rows, width)
    typer.secho(first, bold=True)
    at = first.find("STATE")
    for line in lines:
        state = line[at:].partition(" ")[0] if at >= 0 else ""
        if state in _COLOURS:
            line = line[:at] + typer.style(state, fg=_COLOURS[state]) + line[at + len(state) :]
        typer.echo(line)


def show_fields(fields: Iterable[tuple[str, object]]) -> None:
    given = [(name, str(value)) for name, value in fields if value not in (None, "")]
    width = max(len(name) for name, _ in given) + 2
    for name, value in given:
        show(name.ljust(width) + value.replace("\n", "\n" + " " * width))
