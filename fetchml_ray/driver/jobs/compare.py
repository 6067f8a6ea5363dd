"""What differs between two jobs."""

import difflib
from typing import Any

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import FOLDER, Item, read_tree
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.system.units import KB

_MAX_FILES = 1000
_MAX_TEXT = 128 * KB
_MAX_PATCHES = 50
_SETTINGS = (
    "command",
    "shell",
    "notebook",
    "workdir",
    "env",
    "resources",
    "sandbox",
    "mounts",
    "nodes",
)


def compare(store: BlobStore, a: Manifest, b: Manifest) -> dict[str, Any]:
    """Each section maps a name to its two values. `patches` shows the changes in text files."""
    code = _changed(*(_items(store, job.code.tree) for job in (a, b)))
    data = _changed(*(_items(store, job.snapshot.id if job.snapshot else None) for job in (a, b)))
    patches = {path: _patch(store, path, *code[path]) for path in list(code)[:_MAX_PATCHES]}
    return {
        "code": _hashes(code),
        "patches": {path: patch for path, patch in patches.items() if patch},
        "packages": _changed(
            *({"python": j.environment.python, **j.environment.packages} for j in (a, b))
        ),
        "params": _changed(a.params, b.params),
        "data": _hashes(data),
        "settings": _changed(_settings(a), _settings(b)),
    }


def _settings(job: Manifest) -> dict[str, Any]:
    found = {key: job.spec.get(key) for key in _SETTINGS}
    for section in ("env", "resources", "sandbox"):
        found |= {f"{section}.{key}": value for key, value in (found.pop(section) or {}).items()}
    image = job.image and f"{job.image.reference} {(job.image.id or '')[:12]}"
    return {
        **found,
        "image": image,
        "runtime": job.runtime,
        "commit": job.code.git and job.code.git.commit,
    }


def _items(store: BlobStore, tree: str | None) -> dict[str, Item]:
    items = read_tree(store, tree).items if tree else {}
    return {path: item for path, item in items.items() if item.kind != FOLDER}


def _changed(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {key: (a.get(key), b.get(key)) for key in sorted({*a, *b}) if a.get(key) != b.get(key)}


def _hashes(changed: dict[str, tuple[Item | None, Item | None]]) -> dict[str, list[str | None]]:
    listed = {
        path: [item and f"{item.kind} {item.content[:12]}" for item in changed[path]]
        for path in list(changed)[:_MAX_FILES]
    }
    more = len(changed) - len(listed)
    return {**listed, "...": [f"{more} more"] * 2} if more else listed


def _patch(store: BlobStore, path: str, *items: Item | None) -> str:
    if any(item and (not item.is_file or item.size > _MAX_TEXT) for item in items):
        return ""
    old, new = (store.read(item.content).decode(errors="replace") if item else "" for item in items)
    if "\0" in old + new:
        return ""
    return "\n".join(
        difflib.unified_diff(
            old.splitlines(), new.splitlines(), f"a/{path}", f"b/{path}", lineterm=""
        )
    )
