"""Resolving a job's declared dependencies to a lock, with uv, conda or Poetry."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from fetchml_ray.agent.build import conda
from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.build.installer import Installer
from fetchml_ray.content.blobs import BlobStore, digest_of_file
from fetchml_ray.content.tree import read_tree, write_tree
from fetchml_ray.dependencies.declare import Declaration
from fetchml_ray.dependencies.lock import Lock
from fetchml_ray.launch.environment import torch_backend
from fetchml_ray.protocol.facts import InImage, NodeFacts, Python

_FAILURE = "the packages could not be resolved"
_LOCAL_PATH = re.compile(
    r"(?:-e )?(?:[\w.\[\],-]+ @ )?(?:file://)?(?:/?\$\{PROJECT_ROOT\}/)?"
    r"(.+?)(\[[\w,-]+\])?( ?;.*| +--hash.*)?"
)


def resolve(
    build: BuildFolder,
    facts: NodeFacts,
    store: BlobStore,
    tree: str,
    wanted: Declaration,
    base: Python | InImage,
) -> Lock:
    """Pins every dependency for `base`, a Python or an image."""
    with build.scratch() as code:
        write_tree(store, read_tree(store, tree), code)
        here = code if wanted.kind == "requirements" else code / wanted.folder
        resolver = _Resolver(build, facts, wanted, here)
        urls: list[str] = []
        if wanted.conda:
            with build.scratch() as prefix:
                conda.create(build, prefix, wanted.conda)
                urls = [f"{each['url']}#{each['md5']}" for each in conda.records_in(prefix)]
                pins = resolver.on_top_of(prefix) if wanted.lines else []
        elif wanted.kind in ("uv", "poetry"):
            pins = resolver.exported(base if isinstance(base, Python) else facts.base_python)
        else:
            pins = resolver.compiled(base) if isinstance(base, Python) else resolver.on_top_of(base)
        requirements, archives, projects = _split_local(pins, here, code)
    minor = base.version.rpartition(".")[0] if isinstance(base, Python) and not urls else None
    return Lock(
        python=minor and (wanted.wanted.python or minor),
        requirements=[
            *wanted.options,
            *(_with_login(line, wanted.logins) for line in requirements),
        ],
        flags=[*wanted.flags, *_torch_flags(resolver.torch, requirements)],
        conda=urls,
        archives={**wanted.archives, **archives},
        projects=sorted({*wanted.projects, *projects}),
    )


@dataclass
class _Resolver:
    build: BuildFolder
    facts: NodeFacts
    wanted: Declaration
    here: Path

    @property
    def torch(self) -> str | None:
        return (
            None if self.wanted.kind in ("uv", "poetry") else torch_backend(self.wanted, self.facts)
        )

    def compiled(self, python: Python, *more: str) -> list[str]:
        """Returns the pins from `uv pip compile`."""
        flags = [
            "--no-header",
            "--no-annotate",
            f"--python={python.executable}",
            "-o=fetchml-lock.txt",
        ]
        command = [find_uv_bin(), "pip", "compile", *flags, *more, *self._flags(), *self._sources()]
        self.build.run(command, _FAILURE, cwd=self.here, quiet=True)
        return self._read("fetchml-lock.txt")

    def on_top_of(self, target: Path | InImage) -> list[str]:
        """Returns pins for only what an image or conda environment does not already satisfy."""
        sources = [f"--requirement={source}" for source in self._sources()]
        arguments = ["install", "--dry-run", *self._flags(), *sources]
        output = Installer(self.build, self.facts, target).pip(arguments, _FAILURE, self.here)
        return re.findall(r"^ \+ (.+)$", output, re.MULTILINE)

    def exported(self, python: Python) -> list[str]:
        """Returns the pins in uv.lock or poetry.lock, plus those of any extra packages."""
        uv, extras = find_uv_bin(), self.wanted.wanted.extras
        if self.wanted.kind == "uv":
            command = [
                uv,
                "export",
                "--frozen",
                "--no-header",
                "--no-annotate",
                "--no-emit-project",
            ]
            command += [f"--python={python.executable}", *(f"--extra={name}" for name in extras)]
        else:
            command = [
                uv,
                "tool",
                "run",
                "--quiet",
                f"--python={self.facts.base_python.executable}",
            ]
            command += ["--with=poetry-plugin-export", "poetry", "export", "--no-interaction"]
            command += [f"--extras={name}" for name in extras]
        quiet = {"POETRY_VIRTUALENVS_CREATE": "false", "POETRY_KEYRING_ENABLED": "false"}
        failure = f"{self.wanted.file} could not be read"
        self.build.run(
            [*command, "-o", "fetchml-export.txt"], failure, self.here, quiet, quiet=True
        )
        pins = self._read("fetchml-export.txt")
        if not self.wanted.lines:
            return pins
        versions = [line.partition(" --hash")[0] for line in pins if re.match(r"[\w.-]+==", line)]
        (self.here / "fetchml-locked.txt").write_text("\n".join(versions))
        added = self.compiled(python, "--constraint=fetchml-locked.txt")
        locked = set(map(_package_name, pins))
        return pins + [line for line in added if _package_name(line) not in locked]

    def _flags(self) -> list[str]:
        extras = self.wanted.wanted.extras if self.wanted.kind == "pyproject" else []
        return [f"--extra={name}" for name in extras] + [f"--torch-backend={self.torch}"] * bool(
            self.torch
        )

    def _sources(self) -> list[str]:
        wanted = self.wanted
        sources = {
            "requirements": [f"./{wanted.file}"] * bool(wanted.file),
            "pyproject": ["pyproject.toml"],
        }
        lines = [*(f"--extra-index-url {url}" for url in wanted.wanted.indexes), *wanted.lines]
        (self.here / "fetchml-with.txt").write_text("\n".join(lines))
        own = sources.get(wanted.kind, [])
        return own + ["fetchml-with.txt"] * bool(lines or not own)

    def _read(self, name: str) -> list[str]:
        lines = (self.here / name).read_text().replace("\\\n", " ").splitlines()
        return [
            " ".join(line.split())
            for line in lines
            if line.strip() and not line.lstrip().startswith("#")
        ]


def _package_name(line: str) -> str:
    return canonicalize_name(re.split(r"[=@\[; ]", line)[0])


def _split_local(
    pins: list[str], here: Path, code: Path
) -> tuple[list[str], dict[str, str], list[str]]:
    """Splits pins into requirements, the hashes of local archives, and local project folders.

    Local paths become relative to `code`.
    """
    requirements, archives, projects = [], {}, []
    for line in pins:
        match = _LOCAL_PATH.fullmatch(line)
        path = (here / unquote(match[1])[:255]).resolve() if match else None
        if not (path and path.is_relative_to(code) and path.exists()):
            requirements.append(line)
        elif path.is_dir():
            projects.append(str(path.relative_to(code)))
        else:
            archives[str(path.relative_to(code))] = digest_of_file(path)
            requirements.append(f"./{path.relative_to(code)}")
    return requirements, archives, projects


def _with_login(line: str, logins: dict[str, str]) -> str:
    """Restores the `${NAME}` credentials in a URL, which uv omits or masks in its output."""
    for host, login in logins.items():
        line = f"://{login}@{host}/".join(re.split(rf"://(?:[^/@\s]*@)?{re.escape(host)}/", line))
    return line


def _torch_flags(backend: str | None, requirements: list[str]) -> list[str]:
    """Pins the PyTorch build that `auto` chose, so that a rerun elsewhere gets the same one."""
    builds = (re.match(r"torch\w*==[^+\s]+\+([\w.]+)", line) for line in requirements)
    chosen = next((build[1] for build in builds if build), None)
    return [f"--torch-backend={chosen}"] if backend and chosen else []
