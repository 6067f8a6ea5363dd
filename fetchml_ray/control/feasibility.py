"""Refusing at once a job that no limit and no node would ever let start."""

from fetchml_ray.control.context import Context
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.model.errors import Refused
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.scheduling.capacity import Demand, Node
from fetchml_ray.scheduling.explain import beyond_limits, beyond_nodes
from fetchml_ray.scheduling.jobs import Shape


async def check_feasible(context: Context, nodes: Nodes, shapes: set[Shape]) -> None:
    for shape in shapes:
        if problem := beyond_limits(context.scheduler.state, shape):
            raise Refused(problem)
    if nodes.want(feature for shape in shapes for feature in shape.demand.features):
        await nodes.check_paths()
    for demand in {shape.demand for shape in shapes}:
        await _check_possible(context, nodes, demand)


async def _check_possible(context: Context, nodes: Nodes, demand: Demand) -> None:
    def problem() -> str | None:
        known = context.scheduler.state.nodes.values()
        return beyond_cluster([(node, nodes.members[node.name].facts) for node in known], demand)

    if not problem():
        return
    autoscale = context.settings.autoscale
    if autoscale or (autoscale is None and await context.cluster.can_grow()):
        return
    await nodes.settle()
    if text := problem():
        raise Refused(text)


def beyond_cluster(nodes: list[tuple[Node, NodeFacts]], demand: Demand) -> str | None:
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
