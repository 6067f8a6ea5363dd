"""Showing Ray's autoscaler a queue that it cannot see by itself."""

from collections import Counter

from fetchml_ray.driver.engine import Engine
from fetchml_ray.driver.tasks import deadline
from fetchml_ray.protocol.cluster import Cluster
from fetchml_ray.scheduling.capacity import Demand
from fetchml_ray.scheduling.policy import Scope
from fetchml_ray.scheduling.state import SchedulerState
from fetchml_ray.system.units import WHOLE

_MAX_WAITING = 1000


def wanted_capacity(state: SchedulerState) -> list[Demand]:
    """What runs, and what would if there were room. Ray takes it as a floor on the total."""
    demands = [allocation.job.shape.demand for allocation in state.allocations.values()]
    if state.policy.all_drained:
        return demands
    running: Counter[Scope] = state.usage.running.copy()
    gpus: Counter[Scope] = state.usage.gpus.copy()
    budget = _MAX_WAITING
    for line in sorted(state.lines.values(), key=lambda line: state.rank(line.shape), reverse=True):
        demand, count = line.shape.demand, min(budget, len(line.jobs))
        for scope in line.scopes:
            limit = state.policy.limit(scope)
            if limit.running is not None:
                count = min(count, max(0, limit.running - running[scope]))
            if limit.gpus is not None and demand.gpus:
                count = min(count, max(0, (limit.gpus - gpus[scope]) // demand.gpus))
        for scope in line.scopes:
            running[scope] += count
            gpus[scope] += count * demand.gpus
        demands += [demand] * count
        budget -= count
    return demands


class Autoscaling:
    def __init__(self, cluster: Cluster, engine: Engine) -> None:
        self._cluster, self._engine = cluster, engine
        self._asked: Counter[Demand] | None = None

    async def report(self) -> None:
        """Tells the autoscaler what is wanted, if that has changed."""
        self._engine.require_serving()
        demands = wanted_capacity(self._engine.state)
        if Counter(demands) != self._asked:
            self._asked = None
            with deadline("the request to the autoscaler"):
                await self._cluster.ask_for([_bundle(demand) for demand in demands])
            self._asked = Counter(demands)


def _bundle(demand: Demand) -> dict[str, float]:
    # A share by memory depends on the card, so it asks for a whole one.
    gpus = demand.gpus / WHOLE or demand.cards
    amounts = {"CPU": demand.cpus / WHOLE, "memory": demand.memory, "GPU": gpus}
    return {name: amount for name, amount in amounts.items() if amount}
