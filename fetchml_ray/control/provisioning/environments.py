"""Getting a job's packages onto a node."""

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import Any

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.build.install import find_environment, install
from fetchml_ray.agent.build.interpreter import fetch_python, find_python
from fetchml_ray.agent.build.projects import build_projects
from fetchml_ray.agent.build.resolve import resolve
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.control.context import cached_tree
from fetchml_ray.control.provisioning.errand import FRESH_FOR, Errand
from fetchml_ray.dependencies.declare import declare
from fetchml_ray.dependencies.lock import Lock
from fetchml_ray.launch.environment import environment_path, torch_backend
from fetchml_ray.protocol.facts import InImage, Python
from fetchml_ray.protocol.launch_request import Provisioned


async def provide_environment(
    errand: Errand, provisioned: Provisioned, image: InImage | None
) -> None:
    member, facts, tree = errand.member, errand.member.facts, errand.manifest.code.tree
    record = errand.manifest.environment
    errand.pin(errand.manifest)
    if not record.lock:
        record.lock = await _resolve(errand, image)
        errand.pin(errand.manifest)
    lock = Lock.decode(errand.context.content.read(record.lock))
    base = image or await _python(errand, lock.python)
    entry = CacheEntry(environment_path(facts, lock, base))

    async def make(shop: BuildFolder) -> Any:
        return await member.call(install, shop, facts, member.content, tree, lock, base)

    find = partial(find_environment, facts, entry)
    made = await errand.cached("environment", "building its environment", entry, find, make)
    record.key = entry.path.name.removeprefix("environment-")
    record.python, record.packages = made.get("python"), made["packages"]
    if image and made.get("image"):
        record.image = provisioned.image = made["image"]
    else:
        provisioned.environment, provisioned.conda = str(entry.path), made["conda"]
        provisioned.interpreter = tuple(made["folders"])
    if lock.projects:
        target = InImage(image.engine, record.image) if image and record.image else entry.path
        provisioned.projects = await _projects(errand, lock, target)


async def _projects(errand: Errand, lock: Lock, target: Path | InImage) -> str:
    member, facts, tree = errand.member, errand.member.facts, errand.manifest.code.tree
    entry = CacheEntry(facts.work.cached(f"projects-{errand.manifest.environment.key}-{tree[:20]}"))

    async def make(shop: BuildFolder) -> Any:
        return await member.call(
            build_projects, shop, facts, entry, member.content, tree, lock.projects, target
        )

    await errand.cached("project", "installing the project", entry, entry.find, make)
    return str(entry.path)


async def _python(errand: Errand, request: str | None) -> Python:
    member = errand.member

    async def fetch(shop: BuildFolder) -> Python:
        return await member.call(fetch_python, shop, member.facts, request or "")

    found = await member.call(find_python, member.facts, request)
    return found or await errand.build(f"fetching Python {request}", (member.name, request), fetch)


async def _resolve(errand: Errand, image: InImage | None) -> str:
    context = errand.context
    member = errand.member
    facts = errand.member.facts
    tree_id = errand.manifest.code.tree
    tree = await asyncio.to_thread(cached_tree, context.content, tree_id)
    wanted = await asyncio.to_thread(declare, context.content, tree, errand.spec)
    assert wanted
    base = image or await _python(errand, None if wanted.conda else wanted.python)
    by_driver = facts.name if torch_backend(wanted, facts) == "auto" else ""
    beneath = base.image if isinstance(base, InImage) else base.version
    note = f"lock {wanted.inputs} {facts.platform} {beneath} {by_driver}"
    known = errand.fresh(note, 0 if wanted.moving else FRESH_FOR)
    if known and not context.content.missing([known["lock"]]):
        return str(known["lock"])

    async def make(shop: BuildFolder) -> str:
        lock = await member.call(resolve, shop, facts, member.content, tree_id, wanted, base)
        async with context.admitting.together():
            digest = await asyncio.to_thread(context.content.add, lock.encode())
            context.ledger.set_note(note, {"lock": digest, "at": time.time()})
        return digest

    return await errand.build("resolving its packages", note, make)
