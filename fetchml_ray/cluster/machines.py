"""The driver's view of a Ray cluster."""

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import ray
from ray.autoscaler.sdk import request_resources

from fetchml_ray.cluster.agents import Agents
from fetchml_ray.cluster.export import Export
from fetchml_ray.cluster.slots import Slots
from fetchml_ray.control.cluster import Machine
from fetchml_ray.control.meters import Values
from fetchml_ray.scheduling.capacity import Demand
from fetchml_ray.system.units import WHOLE

P = ParamSpec("P")
T = TypeVar("T")


class RayCluster(Slots):
    def __init__(self, namespace: str) -> None:
        super().__init__(namespace)
        context = ray.get_runtime_context()
        self.address: str = context.gcs_address
        self._head = context.get_node_id()
        self._agents = Agents(self._is_alive)
        self._asked = False
        self._export = Export()
        dashboard = ray.experimental.internal_kv._internal_kv_get(
            "dashboard", namespace="dashboard"
        )
        self._dashboard = f"http://{dashboard.decode()}" if dashboard else None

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
            for node in await asyncio.to_thread(ray.nodes)
            if node["Alive"]
        ]

    async def call(
        self, node_id: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        if node_id == self._head:
            return await asyncio.to_thread(function, *args, **kwargs)
        answer: T = await self._agents.call(node_id, function, args, kwargs)
        return answer

    async def can_grow(self) -> bool:
        return await asyncio.to_thread(_has_autoscaler)

    async def ask_for(self, demands: Sequence[Demand]) -> None:
        # The request is one for the whole cluster, so an idle driver leaves another's alone.
        if demands or self._asked:
            await asyncio.to_thread(request_resources, bundles=[_bundle(each) for each in demands])
            self._asked = bool(demands)

    def export(self, values: dict[str, Values], executions: list[float]) -> None:
        self._export.send(values, executions)

    def describe(self) -> dict[str, Any]:
        return {
            "ray_address": self.address,
            "dashboard_url": self._dashboard,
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


def _bundle(demand: Demand) -> dict[str, Any]:
    # A share by memory depends on the card, so it asks for a whole one.
    gpus = demand.gpus / WHOLE or demand.cards
    amounts = {"CPU": demand.cpus / WHOLE, "memory": demand.memory, "GPU": gpus}
    return {name: amount for name, amount in amounts.items() if amount}


def _has_autoscaler() -> bool:
    """Whether the autoscaler has a kind of node that it may still add."""
    config = ray._private.state.state.get_cluster_config()
    return bool(config) and any(group.max_count for group in config.node_group_configs)
