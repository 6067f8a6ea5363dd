"""Getting onto a node what jobs share: code, images and environments."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fetchml_ray.control.builds import Builds, Make
from fetchml_ray.control.context import Context, cached_tree
from fetchml_ray.control.nodes import Member
from fetchml_ray.control.transfer import send_blobs
from fetchml_ray.model.manifest import ImageRecord, Manifest
from fetchml_ray.model.spec import JobSpec
from fetchml_ray.model.units import MB
from fetchml_ray.node.building import BuildFailed, Workshop
from fetchml_ray.node.environments.declare import declare
from fetchml_ray.node.environments.install import Installed, find_installed, install
from fetchml_ray.node.environments.lock import Lock
from fetchml_ray.node.environments.resolve import resolve
from fetchml_ray.node.images import Image, find_image, pull_image

LARGE = 32 * MB
"""Moving less than this is over so soon that the job keeps its place in line meanwhile."""

_FRESH_FOR = 600
"""Seconds for which a resolution also serves jobs submitted after it."""

T = TypeVar("T")


@dataclass
class Provisioner:
    """Serves one job on one node."""

    context: Context
    builds: Builds
    member: Member
    manifest: Manifest
    spec: JobSpec
    log: Path
    report: Callable[[str | None], None]
    """Tells the scheduler of a slow step, so that the slot goes to other jobs meanwhile."""

    async def _build(self, doing: str | None, key: Hashable, make: Make[T]) -> T:
        if doing:
            self.report(doing)
        return await self.builds.share(key, self.member, make, self.log)

    async def tree(self, id: str, what: str) -> None:
        member, store = self.member, self.context.content
        if member.machine.is_head or not await member.call(member.content.missing, [id]):
            return
        tree = await asyncio.to_thread(cached_tree, store, id)
        sizes = {item.content: item.size for _, item in tree.files()}

        async def send(shop: Workshop) -> None:
            missing = await member.call(member.content.missing, list(sizes))
            # The list goes last, so a node that has the list has every file.
            wanted = {digest: sizes[digest] for digest in missing}
            await send_blobs(store, member, shop, {**wanted, id: store.path(id).stat().st_size})

        await self._build(f"copying {what}" if tree.size > LARGE else None, (member.name, id), send)

    async def image(self, wanted: ImageRecord) -> Image:
        member, podman = self.member, self.member.facts.podman
        assert podman
        if found := await member.call(find_image, podman, wanted.id or wanted.reference):
            return found
        source = pinned_reference(wanted)
        if self.context.settings.pull == "never":
            raise BuildFailed(
                f"the image {source} is not on {member.name}, and the setting `pull` is never; "
                "load it there with podman"
            )

        async def pull(shop: Workshop) -> Image:
            return await member.call(pull_image, shop, podman, source)

        return await self._build(f"pulling {source}", (member.name, source), pull)

    async def environment(self) -> Installed:
        member, tree = self.member, self.manifest.code.tree
        lock = Lock.decode(self.context.content.read(await self._lock()))
        if found := await member.call(find_installed, member.facts, lock):
            return found

        async def make(shop: Workshop) -> Installed:
            return await member.call(install, shop, member.facts, member.content, tree, lock)

        return await self._build("building its environment", (member.name, lock.encode()), make)

    async def _lock(self) -> str:
        """The first lock that a job gets is the one that it keeps, on any node and in any attempt."""
        lock = self.manifest.environment.lock or await self._resolve()
        with self.context.ledger.edit(self.manifest.id) as record:
            record.manifest.environment.lock = record.manifest.environment.lock or lock
            return record.manifest.environment.lock

    async def _resolve(self) -> str:
        context, member, tree_id = self.context, self.member, self.manifest.code.tree
        tree = await asyncio.to_thread(cached_tree, context.content, tree_id)
        wanted = await asyncio.to_thread(declare, context.content, tree, self.spec.environment)
        assert wanted
        facts = member.facts
        key = f"lock {wanted.inputs} {facts.platform} {facts.base_python.version}"
        known = context.ledger.note(key)
        fresh_for = 0 if wanted.moving else _FRESH_FOR
        if known and self.manifest.submitted_at.timestamp() < known["at"] + fresh_for:
            return str(known["lock"])

        async def make(shop: Workshop) -> str:
            lock = await member.call(resolve, shop, facts, member.content, tree_id, wanted)
            digest = await asyncio.to_thread(context.content.add, lock.encode())
            context.ledger.set_note(key, {"lock": digest, "at": time.time()})
            return digest

        return await self._build("resolving its packages", key, make)


def pinned_reference(image: ImageRecord) -> str:
    """Once a job has an image, only that very image will do."""
    if not image.digest:
        return image.reference
    name = image.reference.partition("@")[0]
    repository, _, tag = name.rpartition(":")
    return f"{name if '/' in tag or not repository else repository}@{image.digest}"
