"""Writes the tables of job-file.md and settings.md from the models, and the reference: `make docs`."""

import json
import runpy
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from fetchml_ray.model.settings import Settings
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.model.strict import section_in
from fetchml_ray.system.units import MB, format_size

KEYS: dict[str, type[BaseModel]] = {"job-file.md": JobSpec, "settings.md": Settings}
REFERENCE = runpy.run_path(str(Path(__file__).with_name("reference.py")))["PAGES"]
PAGES = [*KEYS, *REFERENCE]
MARK = "<!-- `make docs` writes what follows. -->\n"


def rows(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if not field.description:
            continue
        default, shown = field.default, ""
        if isinstance(default, str | int | float):
            is_size = isinstance(default, int) and default >= MB
            shown = f"`{format_size(default) if is_size else json.dumps(default)}`".replace('"', "")
        yield f"| `{prefix}{name}` | {shown} | {field.description} |"
        if (inner := section_in(field.annotation)) and (model is JobSpec or name != "sandbox"):
            step = {"dict": ".NAME.", "list": "[]."}.get(str(field.annotation)[:4], ".")
            yield from rows(inner, f"{prefix}{name}{step}")


def page(name: str) -> str:
    if name in REFERENCE:
        return "\n".join(REFERENCE[name]())
    written = Path(__file__).with_name(name).read_text().partition(MARK)[0]
    return "\n".join(
        [written + MARK, "| Key | Default | Meaning |", "|---|---|---|", *rows(KEYS[name]), ""]
    )


if __name__ == "__main__":
    for each in PAGES:
        (Path(__file__).parent / each).write_text(page(each))
