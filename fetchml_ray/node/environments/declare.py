"""What a job's code says about its dependencies. This is read at submit, before any node is asked."""

import json
from dataclasses import dataclass

import tomli

from fetchml_ray.content.blobs import BlobStore, digest_of
from fetchml_ray.content.tree import Tree
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.spec import Environment
from fetchml_ray.node.environments.requirements import Inputs

_SEARCH_ORDER = (
    "environment.yml",
    "environment.yaml",
    "uv.lock",
    "poetry.lock",
    "pyproject.toml",
    "requirements.txt",
)


@dataclass(frozen=True)
class Declaration:
    kind: str
    file: str | None
    wanted: Environment
    inputs: str
    """A hash of all that the resolver reads."""
    archives: dict[str, str]
    options: list[str]
    moving: bool


def declare(store: BlobStore, tree: Tree, wanted: Environment) -> Declaration | None:
    """None if the job needs nothing installed."""
    inputs = Inputs(store, tree)
    file = wanted.file or next(
        (name for name in _SEARCH_ORDER if _declares(store, tree, name)), None
    )
    if file and not file.endswith((".txt", ".in")):
        raise Refused(f"{file} cannot be installed by this version; set environment.file")
    if file:
        inputs.follow(inputs.need(file, "environment.file"))
    if inputs.projects:
        raise Refused(f"{file} installs a folder, which this version cannot do")
    if not inputs.has_packages and not wanted.packages:
        return None
    hashes = {path: tree.items[path].content for path in inputs.files | inputs.archives}
    digest = digest_of(json.dumps([file, hashes, wanted.model_dump()], sort_keys=True).encode())
    archives = {path: hashes[path] for path in sorted(inputs.archives)}
    moving = inputs.moving or any("://" in package for package in wanted.packages)
    return Declaration("requirements", file, wanted, digest, archives, inputs.options, moving)


def _declares(store: BlobStore, tree: Tree, name: str) -> bool:
    inputs = Inputs(store, tree)
    if not (path := inputs.find(name)):
        return False
    if name != "pyproject.toml":
        return True
    try:
        return bool(tomli.loads(inputs.text(path)).get("project", {}).get("dependencies"))
    except tomli.TOMLDecodeError as error:
        raise Refused(f"{name} is not valid TOML: {error}") from None
