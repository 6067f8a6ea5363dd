"""`protocol.cluster.Cluster`, on Ray."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from fetchml_ray.cluster import compat
from fetchml_ray.cluster.agents import Agents
from fetchml_ray.cluster.export import Export
from fetchml_ray.cluster.supervisors import Supervisors, ask_ray
from fetchml_ray.protocol.cluster import Machine, Sample


class RayCluster(Supervisors):
    def __init__(self, namespace: str) -> None:
        super().__init__(namespace)
        context = ray.get_runtime_context()
        self.address: str = context.gcs_address
        self._head = context.get_node_id()
        self._agents = Agents(self._head, self._is_alive)
        self._asked = False
        self._export = Export()
        self._dashboard = compat.dashboard_address()

    async def machines(self) -> list[Machine]:
        self._agents.retire_idle()
        return [
            Machine(
                id=node["NodeID"],
                cpus=node["Resources"].get("CPU", 0),
                memory=int(node["Resources"].get("memory", 0)),
                gpus=int(node["Resources"].get("GPU", 0)),
                is_head=node["NodeID"] == self._head,
                address=node["NodeManagerAddress"],
            )
            for node in await ask_ray(ray.nodes)
            if node["Alive"]
        ]

    async def call_agent(self, node_id: str, request: Any) -> Any:
        return await self._agents.call(node_id, request)

    async def can_grow(self) -> bool:
        return await ask_ray(compat.autoscaler_may_add_nodes)

    async def ask_for(self, bundles: Sequence[dict[str, Any]]) -> None:
        # The request is one for the whole cluster, so an idle driver leaves another's alone.
        if bundles or self._asked:
            await ask_ray(lambda: request_resources(bundles=list(bundles)))
            self._asked = bool(bundles)

    def export(self, samples: Iterable[Sample]) -> None:
        self._export.send(samples)

    def describe(self) -> dict[str, Any]:
        return {
            "ray_address": self.address,
            "dashboard_url": self._dashboard and f"http://{self._dashboard}",
            "ray_token_file": _token_file(),
            "ray_version": ray.__version__,
        }

    async def _is_alive(self, node_id: str) -> bool:
        return any(machine.id == node_id for machine in await self.machines())


def _token_file() -> str | None:
    if os.environ.get("RAY_AUTH_MODE", "token") != "token":
        return None
    return (
        "$RAY_AUTH_TOKEN"
        if os.environ.get("RAY_AUTH_TOKEN")
        else os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")
    )
