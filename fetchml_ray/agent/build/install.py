"""Installing a lock into a cached environment or a warm image."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from fetchml_ray.agent.build import conda
from fetchml_ray.agent.build.bytecode import compile_later
from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.build.images import find_image, find_own_image, just_made, own_tag
from fetchml_ray.agent.build.installer import Installer
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import read_tree, write_tree
from fetchml_ray.dependencies.lock import Lock
from fetchml_ray.launch.environment import environment_path
from fetchml_ray.protocol.facts import InImage, NodeFacts, Python

_FAILURE = "the packages could not be installed"
_COMPILE_DELAY_S = 5
"""Compiling waits this long, so that the jobs that waited for the environment start first."""


def find_environment(facts: NodeFacts, entry: CacheEntry, job: str) -> Any:
    """Returns a cached environment's metadata or None, and resumes compiling it if necessary."""
    found = find_own_image(facts, entry, job)
    if found and not found.get("image"):
        compile_later(entry.path)
    return found


def install(
    build: BuildFolder,
    facts: NodeFacts,
    store: BlobStore,
    tree: str,
    lock: Lock,
    base: Python | InImage,
) -> Any:
    """Installs the lock on `base`, and returns the metadata of the new cache entry."""
    entry = CacheEntry(environment_path(facts, lock, base))
    with entry.making() as lock_fd, build.scratch() as code:
        write_tree(store, read_tree(store, tree), code)
        (code / "fetchml-lock.txt").write_text("\n".join(lock.requirements))
        install_args = ["install", "--no-deps", *lock.flags, "--requirement=fetchml-lock.txt"]
        if isinstance(base, InImage) and not lock.conda:
            return entry.publish(_build_warm_image(build, facts, entry, base, install_args, code))
        if lock.conda:
            (code / "fetchml-conda.txt").write_text("\n".join(["@EXPLICIT", *lock.conda, ""]))
            conda.create(build, entry.path, ["--file", str(code / "fetchml-conda.txt")], lock_fd)
        elif isinstance(base, Python):
            create = [
                find_uv_bin(),
                "venv",
                "--quiet",
                "--no-project",
                f"--python={base.executable}",
            ]
            build.run(
                [*create, entry.path], "the environment could not be created", holding=lock_fd
            )
        installer = Installer(build, facts, entry.path, lock_fd)
        if lock.requirements:
            installer.pip(install_args, _FAILURE, code)
        packages = {each["name"]: each["version"] for each in conda.records_in(entry.path)}
        python = base if isinstance(base, Python) and not lock.conda else None
        metadata = {
            "python": python.version if python else packages.get("python"),
            "folders": python.folders if python else (),
            "conda": bool(lock.conda),
            "packages": packages | _installed_packages(installer, code),
        }
        entry.publish(metadata)
    compile_later(entry.path, after=_COMPILE_DELAY_S)
    return metadata


def _build_warm_image(
    build: BuildFolder,
    facts: NodeFacts,
    entry: CacheEntry,
    base: InImage,
    install_args: list[str],
    code: Path,
) -> dict[str, Any]:
    """Installs the packages in a container, and commits it as a new image."""
    engine, tag = base.engine, own_tag(facts, entry)
    Installer(build, facts, base).pip(
        [*install_args, "--compile-bytecode"], _FAILURE, code, commit_as=tag
    )
    base_image = find_image(engine, base.image)
    return {
        "engine": engine.name,
        "image": tag,
        "bytes": just_made(engine, tag).size - (base_image.size if base_image else 0),
        "packages": _installed_packages(Installer(build, facts, InImage(engine, tag)), code),
    }


def _installed_packages(installer: Installer, cwd: Path) -> dict[str, str]:
    lister = replace(installer, build=replace(installer.build, log_name="packages.log"))
    output = lister.pip(["list", "--quiet", "--format=json"], _FAILURE, cwd)
    return {each["name"]: each["version"] for each in json.loads(output.splitlines()[-1])}
