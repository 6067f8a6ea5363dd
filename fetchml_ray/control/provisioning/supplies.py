"""All that a job needs on a node, in turn."""

import asyncio

from fetchml_ray.control.context import cached_tree
from fetchml_ray.control.provisioning.environments import provide_environment
from fetchml_ray.control.provisioning.errand import Errand
from fetchml_ray.control.provisioning.images import provide_image, provide_root_image
from fetchml_ray.control.provisioning.trees import provide_snapshot, provide_tree
from fetchml_ray.node.environments.installer import InImage
from fetchml_ray.node.runtimes.identity import needs_root_image
from fetchml_ray.node.runtimes.order import Supplies
from fetchml_ray.node.runtimes.plan import choose_runtime


async def provide(errand: Errand) -> Supplies:
    manifest, supplies = errand.manifest, Supplies()
    engine = errand.member.facts.engine(choose_runtime(errand.spec, errand.member.facts)[0])
    await provide_tree(errand, manifest.code.tree, "its code")
    if manifest.image and engine:
        supplies.image = await provide_image(errand, engine, manifest.image)
    elif engine and needs_root_image(errand.spec, engine):
        supplies.root_image = await provide_root_image(errand, engine)
    if manifest.environment.inputs:
        await provide_environment(
            errand, supplies, InImage(engine, supplies.image) if engine and supplies.image else None
        )
    if manifest.snapshot and manifest.snapshot.id:
        supplies.snapshot_id = manifest.snapshot.id
        supplies.snapshot = await provide_snapshot(
            errand, manifest.snapshot.id, linked=bool(engine)
        )
    if profile := errand.spec.sandbox.seccomp:
        # The stored copy, which an earlier attempt cannot have changed.
        tree = await asyncio.to_thread(cached_tree, errand.context.content, manifest.code.tree)
        item = tree.items.get(profile)
        supplies.seccomp = str(errand.member.content.path(item.content)) if item else profile
    return supplies
