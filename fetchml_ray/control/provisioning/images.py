"""Getting a job's image onto a node."""

import time
from functools import partial
from typing import Any

from fetchml_ray.agent.build.folder import BuildFailed, BuildFolder
from fetchml_ray.agent.build.images import (
    Image,
    find_image,
    find_own_image,
    import_host_root,
    pull_image,
)
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.control.provisioning.errand import FRESH_FOR, Errand
from fetchml_ray.model.manifest import ImageRecord
from fetchml_ray.protocol.facts import Engine


async def provide_root_image(errand: Errand, engine: Engine) -> str:
    facts = errand.member.facts
    entry = CacheEntry(facts.work.cached(f"root-{engine.name}"))

    async def make(shop: BuildFolder) -> Any:
        return await errand.member.call(import_host_root, shop, facts, engine, entry)

    find = partial(find_own_image, facts, entry)
    return str((await errand.cached("image", None, entry, find, make))["image"])


async def provide_image(errand: Errand, engine: Engine, wanted: ImageRecord) -> str:
    errand.pin(errand.manifest)
    if not wanted.id:
        found = await _find_or_pull(errand, engine, wanted)
        wanted.id, wanted.digest = found.id, found.digest
        errand.pin(errand.manifest)
        if wanted.id == found.id:
            return found.id
    if (found := await _find_or_pull(errand, engine, wanted)).id != wanted.id:
        raise BuildFailed(
            f"{wanted.reference} is no longer the image that this job had ({wanted.id[:12]})"
        )
    return found.id


async def _find_or_pull(errand: Errand, engine: Engine, wanted: ImageRecord) -> Image:
    member, policy, source = errand.member, errand.context.settings.pull, _pinned_reference(wanted)
    note = f"pulled {member.name} {engine.name} {source}"
    stale = policy == "always" and not wanted.id and not errand.fresh(note, FRESH_FOR)
    if not stale and (found := await member.call(find_image, engine, wanted.id or source)):
        return found
    if policy == "never":
        raise BuildFailed(
            f"the image {source} is not on {member.name}, and the setting `pull` is never; "
            f"load it there with {engine.name}"
        )

    async def pull(shop: BuildFolder) -> Image:
        pulled = await member.call(pull_image, shop, engine, source)
        errand.context.ledger.set_note(note, {"at": time.time()})
        return pulled

    return await errand.build(f"pulling {source}", (member.name, engine.name, source), pull)


def _pinned_reference(image: ImageRecord) -> str:
    """Once a job has an image, only that very image will do."""
    if not image.digest:
        return image.reference
    name = image.reference.partition("@")[0]
    repository, _, tag = name.rpartition(":")
    return f"{name if '/' in tag or not repository else repository}@{image.digest}"
