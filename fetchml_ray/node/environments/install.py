"""From a lock to a cached environment or a warm image."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from fetchml_ray.content.blobs import BlobStore, digest_of
from fetchml_ray.content.tree import read_tree, write_tree
from fetchml_ray.node.building import Workshop
from fetchml_ray.node.cache import CacheEntry
from fetchml_ray.node.environments import conda
from fetchml_ray.node.environments.bytecode import compile_later
from fetchml_ray.node.environments.installer import InImage, Installer
from fetchml_ray.node.environments.lock import Lock
from fetchml_ray.node.facts import Facts, Python
from fetchml_ray.node.images import find_image, find_own_image, just_made, own_tag

_FAILURE = "the packages could not be installed"
_FIRST_JOBS_START = 5
"""Seconds that compiling leaves the cores to the jobs that waited for the environment."""


def environment_entry(facts: Facts, lock: Lock, base: Python | InImage) -> CacheEntry:
    beneath = asdict(base) if isinstance(base, Python) else [base.engine.name, base.image]
    identity = [lock.encode().decode(), None if lock.conda else beneath, facts.platform]
    return facts.work.cached(f"environment-{digest_of(json.dumps(identity).encode())[:20]}")


def find_environment(facts: Facts, entry: CacheEntry, job: str) -> Any:
    found = find_own_image(facts, entry, job)
    if found and not found.get("image"):
        compile_later(entry.path)
    return found


def install(
    shop: Workshop, facts: Facts, store: BlobStore, tree: str, lock: Lock, base: Python | InImage
) -> Any:
    entry = environment_entry(facts, lock, base)
    with entry.making() as held, shop.scratch() as code:
        write_tree(store, read_tree(store, tree), code)
        (code / "fetchml-lock.txt").write_text("\n".join(lock.requirements))
        fill = ["install", "--no-deps", *lock.flags, "--requirement=fetchml-lock.txt"]
        if isinstance(base, InImage) and not lock.conda:
            return entry.publish(_warm_image(shop, facts, entry, base, fill, code))
        if lock.conda:
            (code / "fetchml-conda.txt").write_text("\n".join(["@EXPLICIT", *lock.conda, ""]))
            conda.create(shop, entry.path, ["--file", str(code / "fetchml-conda.txt")], held)
        elif isinstance(base, Python):
            create = [
                find_uv_bin(),
                "venv",
                "--quiet",
                "--no-project",
                f"--python={base.executable}",
            ]
            shop.run([*create, entry.path], "the environment could not be created", holding=held)
        installer = Installer(shop, facts, entry.path, held)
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
    shop: Workshop, facts: Facts, entry: CacheEntry, base: InImage, fill: list[str], code: Path
) -> dict[str, Any]:
    engine, tag = base.engine, own_tag(facts, entry)
    Installer(shop, facts, base).pip([*fill, "--compile-bytecode"], _FAILURE, code, commit_as=tag)
    beneath = find_image(engine, base.image)
    return {
        "engine": engine.name,
        "image": tag,
        "bytes": just_made(engine, tag).size - (beneath.size if beneath else 0),
        "packages": _listed(Installer(shop, facts, InImage(engine, tag)), code),
    }


def _listed(installer: Installer, cwd: Path) -> dict[str, str]:
    aside = replace(installer, shop=replace(installer.shop, log_name="packages.log"))
    said = aside.pip(["list", "--quiet", "--format=json"], _FAILURE, cwd)
    return {each["name"]: each["version"] for each in json.loads(said.splitlines()[-1])}
