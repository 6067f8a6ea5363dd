"""A dry run: the plan that a job would get, made by the code that makes real ones."""

from dataclasses import asdict
from typing import Any

from fetchml_ray.control.admission import lacks_features
from fetchml_ray.control.launching import launch_for
from fetchml_ray.control.preparation import Prepared
from fetchml_ray.control.tickets import shape_of
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.settings import Settings
from fetchml_ray.model.units import WHOLE
from fetchml_ray.node.environments.install import Installed
from fetchml_ray.node.facts import Facts
from fetchml_ray.node.images import Image
from fetchml_ray.scheduling.capacity import Node
from fetchml_ray.scheduling.explain import beyond_nodes
from fetchml_ray.store.record import Record

_LATER = "KEY"
"""Stands for the environment's key, which is known only once its packages are resolved."""


def preview(record: Record, nodes: list[tuple[Node, Facts]], settings: Settings) -> dict[str, Any]:
    manifest, demand = record.manifest, shape_of(record).demand
    problem = lacks_features((facts for _, facts in nodes), demand.features)
    if problem := problem or beyond_nodes([node for node, _ in nodes], demand):
        raise Refused(problem)
    node, facts = next((node, facts) for node, facts in nodes if node.could_run(demand))
    slot = node.slots(demand, node.empty, heed_occupied=False)[0]
    prepared = Prepared(
        image=Image(manifest.image.reference, None) if manifest.image else None,
        environment=Installed(_LATER, "", {}) if manifest.environment.inputs else None,
    )
    launch = launch_for(manifest, 1, facts, slot, prepared, settings)
    return {
        **manifest.model_dump(
            mode="json", include={"name", "queue", "resources", "code", "notices"}
        ),
        "environment": manifest.environment.model_dump(include={"kind", "file"}),
        "node": node.name,
        "gpus": slot.gpus / WHOLE,
        "launch": asdict(launch),
    }
