"""Reading the dependencies that a job's code declares. This runs at submit, without a node."""

import json
import posixpath
import re
from dataclasses import dataclass, field
from typing import Any

import tomli

from fetchml_ray.content.blobs import BlobStore, digest_of
from fetchml_ray.content.tree import Tree
from fetchml_ray.dependencies.requirements import Inputs
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.loading.yamlfile import parse_yaml
from fetchml_ray.model.spec.job import Environment, JobSpec

_SEARCH_ORDER = (
    "environment.yml",
    "environment.yaml",
    "uv.lock",
    "poetry.lock",
    "pyproject.toml",
    "requirements.txt",
)
_KINDS = {"uv.lock": "uv", "poetry.lock": "poetry", "pyproject.toml": "pyproject"}
_BUILD_FILES = re.compile(r"pyproject\.toml|setup\.(py|cfg)|uv\.toml|.*requirements.*\.(txt|in)")


@dataclass
class Declaration:
    """A job's unresolved dependencies, from its dependency file and its `environment` section."""

    kind: str
    file: str | None
    wanted: Environment
    lines: list[str]
    """Requirements in addition to those in the file."""
    python: str | None
    inputs: str = ""
    """A hash of everything that the resolver reads."""
    options: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    """Arguments for `conda create`."""
    projects: list[str] = field(default_factory=list)
    archives: dict[str, str] = field(default_factory=dict)
    logins: dict[str, str] = field(default_factory=dict)
    moving: bool = False

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.file or "") or "."


def declare(store: BlobStore, tree: Tree, spec: JobSpec) -> Declaration | None:
    """Finds and reads the job's dependencies. Returns None if it needs nothing installed."""
    inputs, wanted = Inputs(store, tree), spec.environment
    file = wanted.file or next(
        (n for n in _SEARCH_ORDER if _declares(Inputs(store, tree), n)), None
    )
    declaration = Declaration(_kind(file), file, wanted, list(wanted.packages), wanted.python)
    for line in (*(f"--extra-index-url {url}" for url in wanted.indexes), *wanted.packages):
        inputs.follow_line(line, "environment.packages")
    if file:
        path = inputs.need(file, "environment.file")
        if declaration.kind == "requirements":
            inputs.follow(path)
        elif declaration.kind == "conda":
            _read_conda(inputs, path, declaration)
        else:
            _read_project(inputs, path, declaration)
    if wanted.extras and declaration.kind not in _KINDS.values():
        raise Refused("environment.extras needs a pyproject.toml that declares dependencies")
    if spec.image and wanted.python and declaration.kind != "conda":
        raise Refused("environment.python: a job with an image gets the image's Python; drop one")
    uses_node_packages = not (
        inputs.has_packages or declaration.kind != "requirements" or wanted.python
    )
    if uses_node_packages and not (spec.image and spec.tools):
        return None
    declaration.lines += spec.tools
    for folder in inputs.projects:
        siblings = (path for path, _ in tree.files() if (posixpath.dirname(path) or ".") == folder)
        inputs.files |= {
            path for path in siblings if _BUILD_FILES.fullmatch(posixpath.basename(path))
        }
    inputs.files |= set(filter(None, map(inputs.find, ("uv.toml", "pyproject.toml"))))
    hashes = {path: tree.items[path].content for path in inputs.files | inputs.archives}
    identity = [file, hashes, wanted.model_dump(), declaration.lines, declaration.projects]
    declaration.inputs = digest_of(json.dumps(identity, sort_keys=True).encode())
    declaration.archives = {path: hashes[path] for path in sorted(inputs.archives)}
    declaration.options, declaration.logins, declaration.moving = (
        inputs.options,
        inputs.logins,
        inputs.moving,
    )
    return declaration


def _kind(file: str | None) -> str:
    name = posixpath.basename(file or "")
    return "conda" if name.endswith((".yml", ".yaml")) else _KINDS.get(name, "requirements")


def _declares(inputs: Inputs, name: str) -> bool:
    """Whether the project has this file and, for pyproject.toml, lists dependencies in it."""
    if not (path := inputs.find(name)):
        return False
    if name != "pyproject.toml":
        return True
    data = _toml(inputs, path)
    project, poetry = _table(data, "project"), _table(data, "tool", "poetry")
    dynamic = "dependencies" in project.get("dynamic", ())
    return bool(project.get("dependencies") or dynamic or poetry.get("dependencies")) or bool(
        project.get("optional-dependencies") and not inputs.find("requirements.txt")
    )


def _toml(inputs: Inputs, path: str) -> dict[str, Any]:
    try:
        return tomli.loads(inputs.text(path))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise Refused(f"{path} is not valid TOML: {error}") from None


def _table(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _read_project(inputs: Inputs, path: str, declaration: Declaration) -> None:
    if not (pyproject := inputs.find(f"{declaration.folder}/pyproject.toml")):
        raise Refused(
            f"{declaration.file} cannot be installed without its pyproject.toml; add that file"
        )
    data, locked = _toml(inputs, pyproject), _toml(inputs, path)
    project, poetry = _table(data, "project"), _table(data, "tool", "poetry")
    declaration.python = declaration.python or project.get("requires-python")
    inputs.projects.add(declaration.folder)
    # As in uv and Poetry, a project that is a package is installed too.
    name = re.sub(r"[-.]", "_", str(project.get("name") or poetry.get("name"))).lower()
    has_package = any(inputs.find(f"{declaration.folder}/{folder}") for folder in ("src", name))
    opted_out = False in (poetry.get("package-mode"), _table(data, "tool", "uv").get("package"))
    if "build-system" in data and has_package and not opted_out:
        declaration.projects.append(declaration.folder)
    if declaration.kind == "uv":
        sources = {
            _table(package, "source").get("registry", "") for package in locked.get("package", ())
        }
        indexes = sorted(url for url in sources if "://" in url)
        inputs.options += [f"--extra-index-url {url}" for url in indexes]
        # The lock's hashes, and not the order of the indexes, say which file is meant.
        declaration.flags += ["--index-strategy=unsafe-best-match"] * (len(indexes) > 1)
    elif declaration.kind == "pyproject":
        for line in project.get("dependencies", ()):
            inputs.follow_line(str(line), pyproject)
        for source in _table(data, "tool", "uv", "sources").values():
            if local := _table(source).get("path"):
                inputs.follow_line(f"./{declaration.folder}/{local}", pyproject)


def _read_conda(inputs: Inputs, path: str, declaration: Declaration) -> None:
    data = parse_yaml(path, inputs.text(path).encode()).data
    listed, channels = data.get("dependencies"), data.get("channels") or ["conda-forge"]
    if not isinstance(listed, list) or not isinstance(channels, list):
        raise Refused(f"{path} needs a list of `dependencies`, and its `channels` must be a list")
    specs = [str(each) for each in listed if isinstance(each, str)]
    if option := next((spec for spec in specs if spec.startswith("-")), None):
        raise Refused(f"{path}: {option!r} is not a conda package; pip's options go under `pip:`")
    for line in (str(line) for each in listed for line in _table(each).get("pip") or ()):
        inputs.follow_line(line, path)
        declaration.lines.append(line)
    is_python = re.compile(r"python\b(?!-)").match
    if declaration.python:
        specs = [spec for spec in specs if not is_python(spec)] + [f"python={declaration.python}"]
    elif not any(map(is_python, specs)):
        specs.append("python")
    given = [f"--channel={channel}" for channel in channels if channel != "nodefaults"]
    declaration.conda = ["--override-channels", *given, *specs]
