"""All that a job needs on a node, in turn."""

import asyncio

from fetchml_ray.control.context import cached_tree
from fetchml_ray.control.provisioning.environments import provide_environment
from fetchml_ray.control.provisioning.errand import Errand
from fetchml_ray.control.provisioning.images import provide_image, provide_root_image
from fetchml_ray.control.provisioning.trees import provide_snapshot, provide_tree
from fetchml_ray.launch.identity import needs_root_image
from fetchml_ray.launch.plan import choose_runtime
from fetchml_ray.protocol.facts import InImage
from fetchml_ray.protocol.launch_request import Provisioned


async def provide(errand: Errand) -> Provisioned:
    manifest, provisioned = errand.manifest, Provisioned()
    engine = errand.member.facts.engine(choose_runtime(errand.spec, errand.member.facts)[0])
    await provide_tree(errand, manifest.code.tree, "its code")
    if manifest.image and engine:
        provisioned.image = await provide_image(errand, engine, manifest.image)
    elif engine and needs_root_image(errand.spec, engine):
        provisioned.root_image = await provide_root_image(errand, engine)
    if manifest.environment.inputs:
        await provide_environment(
            errand,
            provisioned,
            InImage(engine, provisioned.image) if engine and provisioned.image else None,
        )
    if manifest.snapshot and manifest.snapshot.id:
        provisioned.snapshot_id = manifest.snapshot.id
        provisioned.snapshot = await provide_snapshot(
            errand, manifest.snapshot.id, linked=bool(engine)
        )
    if profile := errand.spec.sandbox.seccomp:
        # The stored copy, which an earlier attempt cannot have changed.
        tree = await asyncio.to_thread(cached_tree, errand.context.content, manifest.code.tree)
        item = tree.items.get(profile)
        provisioned.seccomp = str(errand.member.content.path(item.content)) if item else profile
    return provisioned
