"""Finding a project's job file, and merging what was typed on the command line into it."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from fetchml_ray.model.errors import Invalid, KeyPath, Refused
from fetchml_ray.model.loading.yamlfile import Unquoted, YamlFile, read_yaml
from fetchml_ray.model.spec.command import read_scalar

_JOB_FILE_NAMES = ("fetchml.yaml", "fetchml.yml")
_INTERPRETERS = {".py": "python", ".sh": "bash"}

WAYS_TO_RUN = ("command", "shell", "notebook", "function", "jupyter")
_ALTERNATIVES: dict[KeyPath, Collection[str]] = {
    (): WAYS_TO_RUN,
    ("resources",): ("gpus", "gpu_slots", "gpu_memory"),
    ("snapshot",): ("source", "id", "job"),
}
"""Mutually exclusive keys, by section. Overriding one removes the others."""

T = TypeVar("T")


def load_job_file(
    target: str | os.PathLike[str], overrides: dict[str, Any], make: Callable[[Any], T]
) -> T:
    """Reads a project folder, job file or script, applies overrides, and validates with `make`."""
    path = Path(target).expanduser()
    if not path.exists():
        raise Refused(
            f"{target} does not exist; give a project folder, a job file or a script, "
            "and put a command after `--`"
        )
    folder = path if path.is_dir() else path.parent
    if path.is_file() and path.suffix in _INTERPRETERS:
        script = [_INTERPRETERS[path.suffix], f"./{path.name}", *overrides.get("command", ())]
        overrides = {"workdir": ".", **overrides, "command": script}
        path = folder
    elif path.is_file() and path.suffix == ".ipynb":
        overrides, path = {"workdir": ".", "notebook": path.name, **overrides}, folder
    file = _find(folder) if path.is_dir() else read_yaml(path)
    if isinstance(code := file.data.get("code", "."), str):
        file.data["code"] = str((folder / Path(code).expanduser()).resolve())
    _merge(file, file.data, overrides, ())
    return file.build(lambda data: make(_with_typed_params(data)))


def overridden(data: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merges overrides into a job's keys. This modifies `data`."""
    _merge(YamlFile(Path()), data, overrides, ())
    return _with_typed_params(data)


def _find(folder: Path) -> YamlFile:
    found = [folder / name for name in _JOB_FILE_NAMES if (folder / name).exists()]
    if len(found) > 1:
        raise Refused(
            f"{folder} has both {' and '.join(_JOB_FILE_NAMES)}; remove one, or name the file"
        )
    return read_yaml(found[0]) if found else YamlFile(folder)


def _merge(file: YamlFile, into: dict[str, Any], overrides: dict[str, Any], at: KeyPath) -> None:
    if overrides.keys() & (alternatives := _ALTERNATIVES.get(at, ())):
        for key in alternatives:
            into.pop(key, None)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(file, into[key], value, (*at, key))
        elif value is True and isinstance(into.get(key), dict):
            continue  # A section that is already switched on keeps its keys.
        elif key in ("packages", "secrets") and (earlier := into.get(key)):
            into[key] = [*_as_list(earlier), *_as_list(value)]
        else:
            into[key] = value
            file.lines.pop((*at, key), None)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _with_typed_params(data: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(params := data.get("params"), dict):
        return data
    for name, value in params.items():
        if isinstance(value, dict | list):
            problem = "expected one value; put a list in quotes, and nest names with dots (a.b)"
            raise Invalid([(("params", name), problem)])
    typed = {name: str(value) for name, value in params.items() if isinstance(value, Unquoted)}
    values = {name: read_scalar(text) for name, text in typed.items()}
    return {
        **data,
        "params": {**params, **values},
        "spelling": {**data.get("spelling", {}), **typed},
    }
