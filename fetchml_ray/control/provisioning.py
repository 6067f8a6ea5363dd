"""Getting onto a node what jobs share: code, data, images and environments."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fetchml_ray.control.builds import Builds, Make, Waiter
from fetchml_ray.control.context import Context, cached_tree
from fetchml_ray.control.nodes import Member
from fetchml_ray.control.transfer import send_tree
from fetchml_ray.model.manifest import ImageRecord, Manifest
from fetchml_ray.model.spec import JobSpec
from fetchml_ray.model.units import MB
from fetchml_ray.node.building import BuildFailed, Workshop
from fetchml_ray.node.cache import CacheEntry
from fetchml_ray.node.environments.declare import declare
from fetchml_ray.node.environments.install import environment_entry, find_environment, install
from fetchml_ray.node.environments.installer import InImage
from fetchml_ray.node.environments.interpreter import fetch_python, find_python
from fetchml_ray.node.environments.lock import Lock
from fetchml_ray.node.environments.projects import build_projects
from fetchml_ray.node.environments.resolve import resolve, torch_backend
from fetchml_ray.node.facts import Engine, Python
from fetchml_ray.node.images import Image, find_image, find_own_image, import_host_root, pull_image
from fetchml_ray.node.runtimes.identity import needs_root_image
from fetchml_ray.node.runtimes.order import Supplies
from fetchml_ray.node.runtimes.plan import choose_runtime
from fetchml_ray.node.snapshots import find_snapshot, lay_out_snapshot

LARGE = 32 * MB
"""Moving less than this is over so soon that the job keeps its place in line meanwhile."""

_FRESH_FOR = 600
"""Seconds for which a resolution or a pull also serves jobs submitted after it."""

T = TypeVar("T")


@dataclass
class Provisioner:
    """Serves one job on one node, and writes into its copy of the manifest what the job gets."""

    context: Context
    builds: Builds
    member: Member
    manifest: Manifest
    spec: JobSpec
    waiter: Waiter
    report: Callable[[str | None], None]
    """Tells the scheduler of a slow step, so that the slot goes to other jobs meanwhile."""
    pin: Callable[[Manifest], None] = lambda _: None
    """Stores the image and lock that the manifest has, or puts in those that were stored first."""

    async def supplies(self) -> Supplies:
        manifest, supplies = self.manifest, Supplies()
        engine = self.member.facts.engine(choose_runtime(self.spec, self.member.facts)[0])
        await self._tree(manifest.code.tree, "its code")
        if manifest.image and engine:
            supplies.image = await self._image(engine, manifest.image)
        elif engine and needs_root_image(self.spec, engine):
            supplies.root_image = await self._root_image(engine)
        if manifest.environment.inputs:
            await self._environment(
                supplies, InImage(engine, supplies.image) if engine and supplies.image else None
            )
        if manifest.snapshot and manifest.snapshot.id:
            supplies.snapshot_id = manifest.snapshot.id
            supplies.snapshot = await self._snapshot(manifest.snapshot.id, linked=bool(engine))
        if profile := self.spec.sandbox.seccomp:
            # The stored copy, which an earlier attempt cannot have changed.
            tree = await asyncio.to_thread(cached_tree, self.context.content, manifest.code.tree)
            item = tree.items.get(profile)
            supplies.seccomp = str(self.member.content.path(item.content)) if item else profile
        return supplies

    async def _build(self, doing: str | None, key: Hashable, make: Make[T]) -> T:
        if doing:
            self.report(doing)
        return await self.builds.share(key, self.member, make, self.waiter)

    async def _cached(
        self,
        kind: str,
        doing: str | None,
        entry: CacheEntry,
        find: Callable[[str], Any],
        make: Make[Any],
    ) -> Any:
        meters, member, job = self.context.meters, self.member, self.manifest.id
        found = await member.call(find, job)
        meters.add("prewarm_misses" if found is None else "prewarm_hits", kind=kind)

        async def unless_made(shop: Workshop) -> Any:
            if (made := await member.call(find, job)) is not None:
                return made
            meters.add("prewarm_builds", kind=kind)
            with meters.timing("prewarm_seconds", kind=kind):
                return await make(shop)

        return (
            await self._build(doing, (member.name, entry), unless_made) if found is None else found
        )

    async def _tree(self, id: str, what: str) -> None:
        if not self.member.machine.is_head:
            tree = await asyncio.to_thread(cached_tree, self.context.content, id)
            entry = self.member.facts.work.cached(f"tree-{id}")
            send = partial(send_tree, self.context, self.member, tree, entry)
            await self._cached(
                "transfer",
                f"copying {what}" if tree.size > LARGE else None,
                entry,
                entry.find,
                send,
            )

    async def _snapshot(self, id: str, linked: bool) -> str:
        member = self.member
        await self._tree(id, "its snapshot")
        entry = member.facts.work.cached(f"snapshot-{id}{'' if linked else '-copy'}")

        async def make(_: Workshop) -> Any:
            return await member.call(lay_out_snapshot, entry, member.content, id, linked)

        await self._cached(
            "snapshot", "checking its snapshot", entry, partial(find_snapshot, entry), make
        )
        return str(entry.path)

    async def _root_image(self, engine: Engine) -> str:
        facts = self.member.facts
        entry = facts.work.cached(f"root-{engine.name}")

        async def make(shop: Workshop) -> Any:
            return await self.member.call(import_host_root, shop, facts, engine, entry)

        return str(
            (await self._cached("image", None, entry, partial(find_own_image, facts, entry), make))[
                "image"
            ]
        )

    async def _image(self, engine: Engine, wanted: ImageRecord) -> str:
        self.pin(self.manifest)
        if not wanted.id:
            found = await self._find_or_pull(engine, wanted)
            wanted.id, wanted.digest = found.id, found.digest
            self.pin(self.manifest)
            if wanted.id == found.id:
                return found.id
        if (found := await self._find_or_pull(engine, wanted)).id != wanted.id:
            raise BuildFailed(
                f"{wanted.reference} is no longer the image that this job had ({wanted.id[:12]})"
            )
        return found.id

    async def _find_or_pull(self, engine: Engine, wanted: ImageRecord) -> Image:
        member, policy, source = self.member, self.context.settings.pull, pinned_reference(wanted)
        note = f"pulled {member.name} {engine.name} {source}"
        stale = policy == "always" and not wanted.id and not self._fresh(note, _FRESH_FOR)
        if not stale and (found := await member.call(find_image, engine, wanted.id or source)):
            return found
        if policy == "never":
            raise BuildFailed(
                f"the image {source} is not on {member.name}, and the setting `pull` is never; "
                f"load it there with {engine.name}"
            )

        async def pull(shop: Workshop) -> Image:
            pulled = await member.call(pull_image, shop, engine, source)
            self.context.ledger.set_note(note, {"at": time.time()})
            return pulled

        return await self._build(f"pulling {source}", (member.name, engine.name, source), pull)

    async def _environment(self, supplies: Supplies, image: InImage | None) -> None:
        member, facts, tree = self.member, self.member.facts, self.manifest.code.tree
        record = self.manifest.environment
        self.pin(self.manifest)
        if not record.lock:
            record.lock = await self._resolve(image)
            self.pin(self.manifest)
        lock = Lock.decode(self.context.content.read(record.lock))
        base = image or await self._python(lock.python)
        entry = environment_entry(facts, lock, base)

        async def make(shop: Workshop) -> Any:
            return await member.call(install, shop, facts, member.content, tree, lock, base)

        find = partial(find_environment, facts, entry)
        made = await self._cached("environment", "building its environment", entry, find, make)
        record.key = entry.path.name.removeprefix("environment-")
        record.python, record.packages = made.get("python"), made["packages"]
        if image and made.get("image"):
            record.image = supplies.image = made["image"]
        else:
            supplies.environment, supplies.conda = str(entry.path), made["conda"]
            supplies.interpreter = tuple(made["folders"])
        if lock.projects:
            target = InImage(image.engine, record.image) if image and record.image else entry.path
            supplies.projects = await self._projects(lock, target)

    async def _projects(self, lock: Lock, target: Path | InImage) -> str:
        member, facts, tree = self.member, self.member.facts, self.manifest.code.tree
        entry = facts.work.cached(f"projects-{self.manifest.environment.key}-{tree[:20]}")

        async def make(shop: Workshop) -> Any:
            return await member.call(
                build_projects, shop, facts, entry, member.content, tree, lock.projects, target
            )

        await self._cached("project", "installing the project", entry, entry.find, make)
        return str(entry.path)

    async def _python(self, request: str | None) -> Python:
        member = self.member

        async def fetch(shop: Workshop) -> Python:
            return await member.call(fetch_python, shop, member.facts, request or "")

        found = await member.call(find_python, member.facts, request)
        return found or await self._build(
            f"fetching Python {request}", (member.name, request), fetch
        )

    def _fresh(self, note: str, seconds: float) -> Any:
        known = self.context.ledger.note(note)
        return (
            known
            if known and self.manifest.submitted_at.timestamp() < known["at"] + seconds
            else None
        )

    async def _resolve(self, image: InImage | None) -> str:
        context, member, facts, tree_id = (
            self.context,
            self.member,
            self.member.facts,
            self.manifest.code.tree,
        )
        tree = await asyncio.to_thread(cached_tree, context.content, tree_id)
        wanted = await asyncio.to_thread(declare, context.content, tree, self.spec)
        assert wanted
        base = image or await self._python(None if wanted.conda else wanted.python)
        by_driver = facts.name if torch_backend(wanted, facts) == "auto" else ""
        beneath = base.image if isinstance(base, InImage) else base.version
        note = f"lock {wanted.inputs} {facts.platform} {beneath} {by_driver}"
        known = self._fresh(note, 0 if wanted.moving else _FRESH_FOR)
        if known and not context.content.missing([known["lock"]]):
            return str(known["lock"])

        async def make(shop: Workshop) -> str:
            lock = await member.call(resolve, shop, facts, member.content, tree_id, wanted, base)
            async with context.admitting.together():
                digest = await asyncio.to_thread(context.content.add, lock.encode())
                context.ledger.set_note(note, {"lock": digest, "at": time.time()})
            return digest

        return await self._build("resolving its packages", note, make)


def pinned_reference(image: ImageRecord) -> str:
    """Once a job has an image, only that very image will do."""
    if not image.digest:
        return image.reference
    name = image.reference.partition("@")[0]
    repository, _, tag = name.rpartition(":")
    return f"{name if '/' in tag or not repository else repository}@{image.digest}"
