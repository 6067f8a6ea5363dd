"""From a lock to a cached environment or a warm image."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.blobs import digest_of
from fetchml_ray.content.tree import read_tree
from fetchml_ray.content.tree import write_tree
from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.agent.build import conda
from fetchml_ray.agent.build.bytecode import compile_later
from fetchml_ray.launch.environment import environment_path
from fetchml_ray.protocol.facts import InImage
from fetchml_ray.agent.build.installer import Installer
from fetchml_ray.dependencies.lock import Lock
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.protocol.facts import Python
from fetchml_ray.agent.build.images import find_image
from fetchml_ray.agent.build.images import find_own_image
from fetchml_ray.agent.build.images import just_made
from fetchml_ray.agent.build.images import own_tag

_FAILURE = "the packages could not be installed"
_FIRST_JOBS_START = 5
"""Seconds that compiling leaves the cores to the jobs that waited for the environment."""


def find_environment(facts: NodeFacts, entry: CacheEntry, job: str) -> Any:
    found = find_own_image(facts, entry, job)
    if found and not found.get("image"):
        compile_later(entry.path)
    return found


def install(
    build: BuildFolder, facts: NodeFacts, store: BlobStore, tree: str, lock: Lock, base: Python | InImage
) -> Any:
    entry = CacheEntry(environment_path(facts, lock, base))
    with entry.making() as held, build.scratch() as code:
        write_tree(store, read_tree(store, tree), code)
        (code / "fetchml-lock.txt").write_text("\n".join(lock.requirements))
        fill = ["install", "--no-deps", *lock.flags, "--requirement=fetchml-lock.txt"]
        if isinstance(base, InImage) and not lock.conda:
            return entry.publish(_warm_image(build, facts, entry, base, fill, code))
        if lock.conda:
            (code / "fetchml-conda.txt").write_text("\n".join(["@EXPLICIT", *lock.conda, ""]))
            conda.create(build, entry.path, ["--file", str(code / "fetchml-conda.txt")], held)
        elif isinstance(base, Python):
            create = [
                find_uv_bin(),
                "venv",
                "--quiet",
                "--no-project",
                f"--python={base.executable}",
            ]
            build.run([*create, entry.path], "the environment could not be created", holding=held)
        installer = Installer(build, facts, entry.path, held)
        if lock.requirements:
            installer.pip(fill, _FAILURE, code)
        packages = {each["name"]: each["version"] for each in conda.records_in(entry.path)}
        own = base if isinstance(base, Python) and not lock.conda else None
        made = {
            "python": own.version if own else packages.get("python"),
            "folders": own.folders if own else (),
            "conda": bool(lock.conda),
            "packages": packages | _listed(installer, code),
        }
        entry.publish(made)
    compile_later(entry.path, after=_FIRST_JOBS_START)
    return made


def _warm_image(
    build: BuildFolder, facts: NodeFacts, entry: CacheEntry, base: InImage, fill: list[str], code: Path
) -> dict[str, Any]:
    engine, tag = base.engine, own_tag(facts, entry)
    Installer(build, facts, base).pip([*fill, "--compile-bytecode"], _FAILURE, code, commit_as=tag)
    beneath = find_image(engine, base.image)
    return {
        "engine": engine.name,
        "image": tag,
        "bytes": just_made(engine, tag).size - (beneath.size if beneath else 0),
        "packages": _listed(Installer(build, facts, InImage(engine, tag)), code),
    }


def _listed(installer: Installer, cwd: Path) -> dict[str, str]:
    aside = replace(installer, build=replace(installer.build, log_name="packages.log"))
    said = aside.pip(["list", "--quiet", "--format=json"], _FAILURE, cwd)
    return {each["name"]: each["version"] for each in json.loads(said.splitlines()[-1])}
