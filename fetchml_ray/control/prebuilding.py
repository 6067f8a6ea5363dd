"""Building ahead of any job: `fetchml build`, and the images that the settings name."""

import asyncio
from collections.abc import Callable
from typing import Any

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.build.images import find_image, pull_image
from fetchml_ray.control.builds import Builds, Waiter
from fetchml_ray.control.cluster import NODE_FAULTS, NodeLost
from fetchml_ray.control.context import Context
from fetchml_ray.control.nodes import Member, Nodes
from fetchml_ray.control.provisioning.errand import Errand
from fetchml_ray.control.provisioning.supplies import provide
from fetchml_ray.control.tickets import shape_of
from fetchml_ray.model.errors import Refused
from fetchml_ray.protocol.facts import Engine
from fetchml_ray.store.record import Record

_RETRY_PULL = 300


class Prebuilder:
    def __init__(self, context: Context, nodes: Nodes, builds: Builds) -> None:
        self._context, self._nodes, self._builds = context, nodes, builds
        self._pulled: set[tuple[str, str]] = set()
        self.active: set[str] = set()
        self.problems: dict[tuple[str, str], str] = {}

    async def build(
        self, record: Record, secrets: dict[str, str], write: Callable[[bytes], None]
    ) -> list[dict[str, Any]]:
        """Makes what the job would need, on each node that could run it."""
        context, demand, manifest = self._context, shape_of(record).demand, record.manifest
        names = [
            name for name, node in context.scheduler.state.nodes.items() if node.could_run(demand)
        ]
        if not names:
            raise Refused("no node that could run this job is up")
        spec, built = manifest.job_spec(), []
        waiter = Waiter(
            manifest.id, write, {name: secrets[name] for name in spec.environment.secrets}
        )
        self.active.add(manifest.id)
        try:
            for member in [self._nodes.members[name] for name in names]:
                await provide(Errand(context, self._builds, member, manifest, spec, waiter))
                built.append(
                    {"node": member.name, **manifest.model_dump(include={"environment", "image"})}
                )
        except NodeLost:
            raise Refused("a node was lost during the build; try again") from None
        finally:
            self.active.discard(manifest.id)
        return built

    async def pull_ahead(self) -> None:
        settings = self._context.settings
        for member in self._nodes.members.values() if settings.pull != "never" else ():
            engine = member.facts.podman or member.facts.docker
            for image in settings.images:
                if engine and (member.machine.id, image) not in self._pulled:
                    self._pulled.add((member.machine.id, image))
                    self._context.spawn(self._pull(member, engine, image))

    async def _pull(self, member: Member, engine: Engine, image: str) -> None:
        async def pull(shop: BuildFolder) -> Any:
            return await member.call(pull_image, shop, engine, image)

        key = (member.machine.id, image)
        try:
            if self._context.settings.pull == "always" or not await member.call(
                find_image, engine, image
            ):
                await self._builds.share(
                    (member.name, engine.name, image), member, pull, Waiter("ahead")
                )
        except NODE_FAULTS as error:
            self.problems[key] = f"on {member.name} {error}"
            await asyncio.sleep(_RETRY_PULL)
            self._pulled.discard(key)
            del self.problems[key]
