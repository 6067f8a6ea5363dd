"""Showing Ray's autoscaler a queue that it cannot see by itself."""

from collections import Counter

from fetchml_ray.control.context import Context
from fetchml_ray.scheduling.capacity import Demand
from fetchml_ray.scheduling.policy import Scope
from fetchml_ray.scheduling.state import SchedulerState

_MAX_WAITING = 1000


def wanted_capacity(books: SchedulerState) -> list[Demand]:
    """What runs, and what would if there were room. Ray takes it as a floor on the total."""
    demands = [allocation.job.shape.demand for allocation in books.allocations.values()]
    if books.policy.all_drained:
        return demands
    running: Counter[Scope] = books.usage.running.copy()
    gpus: Counter[Scope] = books.usage.gpus.copy()
    budget = _MAX_WAITING
    for line in sorted(books.lines.values(), key=lambda line: books.rank(line.shape), reverse=True):
        demand, count = line.shape.demand, min(budget, len(line.jobs))
        for scope in line.scopes:
            limit = books.policy.limit(scope)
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
    def __init__(self, context: Context) -> None:
        self._context = context
        self._asked: Counter[Demand] | None = None

    async def report(self) -> None:
        demands = wanted_capacity(self._context.scheduler.state)
        if Counter(demands) != self._asked:
            await self._context.cluster.ask_for(demands)
            self._asked = Counter(demands)
