"""Refusing at once a job that no limit and no node would ever let start."""

from collections.abc import Callable

from fetchml_ray.driver.engine import Engine
from fetchml_ray.driver.nodes.registry import NodeRegistry
from fetchml_ray.driver.tasks import deadline
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.settings import Settings
from fetchml_ray.protocol.cluster import Cluster
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.scheduling.capacity import Demand, Node
from fetchml_ray.scheduling.explain import beyond_limits, beyond_nodes
from fetchml_ray.scheduling.jobs import Shape


class Feasibility:
    def __init__(
        self,
        cluster: Cluster,
        engine: Engine,
        nodes: NodeRegistry,
        settings: Callable[[], Settings],
    ) -> None:
        self._cluster, self._engine, self._nodes, self._settings = cluster, engine, nodes, settings

    def known_nodes(self) -> list[tuple[Node, NodeFacts]]:
        """Also those that are set aside, for which a job waits."""
        return [(node.capacity(), node.facts) for node in self._nodes.nodes.values()]

    async def check(self, shapes: set[Shape]) -> None:
        """Raises Refused if a job of one of these shapes could never start."""
        self._engine.require_serving()
        for shape in shapes:
            if problem := beyond_limits(self._engine.state, shape):
                raise Refused(problem)
        demands = {shape.demand for shape in shapes}
        features = {name for demand in demands for name in demand.features}
        await self._nodes.check_mounts(features)
        if not self._first_problem(demands) or await self._can_grow():
            return
        await self._nodes.settle()
        unanswered = await self._nodes.check_mounts(features)
        if problem := self._first_problem(demands):
            raise Refused("; ".join(unanswered) or problem)

    def _first_problem(self, demands: set[Demand]) -> str | None:
        # While no node has joined, nothing is known that could rule a job out.
        if not (nodes := self.known_nodes()):
            return None
        return next(filter(None, (beyond_cluster(nodes, demand) for demand in demands)), None)

    async def _can_grow(self) -> bool:
        if (autoscale := self._settings().autoscale) is not None:
            return autoscale
        with deadline("asking whether the cluster can grow"):
            return await self._cluster.can_grow()


def beyond_cluster(nodes: list[tuple[Node, NodeFacts]], demand: Demand) -> str | None:
    """Why none of these nodes could ever run such a job, if that is so."""
    if not nodes:
        return "no node can run jobs; `fetchml status` says why"
    if offering := [node for node, _ in nodes if demand.features <= node.features]:
        return beyond_nodes(offering, demand)
    lacking = [(facts, min(demand.features - node.features)) for node, facts in nodes]
    causes = "; ".join(
        f"on {facts.name} {_cause(facts, feature)}" for facts, feature in lacking[:3]
    )
    if lacking[0][1].startswith("mount:"):
        return f"no node has all that the job mounts: {causes}"
    return f"the job needs a container, and {causes}. `fetchml doctor` says more."


def _cause(facts: NodeFacts, feature: str) -> str | None:
    causes = {
        "docker": facts.docker_problem,
        "docker-uid": "docker can run a job as another user only if the node runs as root",
        "container-gpu": "an Apple GPU cannot enter a container",
        "image-gpu": "an image needs a CDI spec to get an NVIDIA GPU, and there is none",
    }
    if feature.startswith("mount:"):
        return f"{feature.removeprefix('mount:')} is missing, leads outside mount_roots, or overlaps the home"
    return causes.get(feature, facts.podman_problem)
