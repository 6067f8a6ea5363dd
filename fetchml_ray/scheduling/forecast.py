"""When waiting jobs would start, if every job ran to its time limit and no other came."""

import heapq
import math
from collections.abc import Mapping
from itertools import count, islice

from fetchml_ray.scheduling.capacity import Slot
from fetchml_ray.scheduling.jobs import Job, Line, Shape
from fetchml_ray.scheduling.placement import usable_nodes
from fetchml_ray.scheduling.policy import Scope
from fetchml_ray.scheduling.state import SchedulerState

_MAX_JOBS, _MAX_TRIES = 200, 2000


def forecast(state: SchedulerState, left_s: Mapping[str, float]) -> dict[str, float]:
    """The seconds until each of the first jobs starts. One that waits for a job with no limit is left out.

    `left_s` has the most time that each running job has left, if it has a limit.
    """
    heads = (job for line in state.lines.values() for job in islice(line.jobs, _MAX_JOBS))
    waiting = heapq.nlargest(_MAX_JOBS, heads, lambda job: (state.rank(job.shape), -job.arrival))
    nodes, free, usage = usable_nodes(state), state.free.copy(), state.usage.copy()
    order, starts, moment, tries = count(), dict[str, float](), 0.0, 0
    ends: list[tuple[float, int, Shape, dict[str, Slot]]] = sorted(
        (max(0, left_s[id]), next(order), held.job.shape, held.slots)
        for id, held in state.allocations.items()
        if id in left_s
    )

    def slots_for(job: Job) -> dict[str, Slot]:
        demand = job.shape.demand
        if not _is_within_limits(state, state.lines[job.shape], usage.running, usage.gpus):
            return {}
        fitting = ((n.name, s[0]) for n in nodes if (s := n.slots(demand, free[n.name])))
        slots = dict(islice(fitting, demand.nodes))
        return slots if len(slots) == demand.nodes else {}

    def account(shape: Shape, slots: dict[str, Slot], sign: int) -> None:
        usage.add(shape, slots.values(), sign)
        free.update({at: free[at].minus(slot, sign) for at, slot in slots.items() if at in free})

    while waiting and tries < _MAX_TRIES:
        blocked: set[Shape] = set()
        for job in list(waiting):
            if job.shape in blocked:
                continue
            tries += 1
            if slots := slots_for(job):
                waiting.remove(job)
                starts[job.id] = moment
                account(job.shape, slots, 1)
                if (end := moment + (job.timeout or math.inf)) < math.inf:
                    heapq.heappush(ends, (end, next(order), job.shape, slots))
            else:
                blocked.add(job.shape)
        if not ends:
            break
        moment, _, shape, slots = heapq.heappop(ends)
        account(shape, slots, -1)
    return starts


def _is_within_limits(
    state: SchedulerState, line: Line, running: Mapping[Scope, int], gpus: Mapping[Scope, int]
) -> bool:
    wanted = line.shape.demand.least_gpus
    for scope in line.scopes:
        limit = state.policy.limit(scope)
        if limit.running is not None and running[scope] >= limit.running:
            return False
        if limit.gpus is not None and wanted and gpus[scope] + wanted > limit.gpus:
            return False
    return True
