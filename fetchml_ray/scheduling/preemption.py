"""What to do for a job that fits nowhere: preempt for it, or stop backfilling past it."""

from collections.abc import Collection
from typing import NamedTuple

from fetchml_ray.scheduling.capacity import Node, Room, Slot
from fetchml_ray.scheduling.jobs import Allocation, Job
from fetchml_ray.scheduling.packing import Place
from fetchml_ray.scheduling.state import SchedulerState


class Preemption(NamedTuple):
    place: Place
    victims: list[Allocation]


def plan_preemption(
    state: SchedulerState, job: Job, rooms: list[tuple[Node, Room]]
) -> Preemption | None:
    """The cheapest way in, given each node's room once the attempts now stopping are gone."""
    plans = [plan for node, room in rooms if (plan := _preempt_on(state, job, node, room))]

    def cost(plan: Preemption) -> tuple[object, ...]:
        dearest = max((state.rank(victim.job.shape) for victim in plan.victims), default=())
        return dearest, len(plan.victims), plan.place.node.name not in job.preparations

    return min(plans, key=cost, default=None)


def _preempt_on(state: SchedulerState, job: Job, node: Node, room: Room) -> Preemption | None:
    def slots_without(allocations: list[Allocation]) -> list[Slot]:
        return node.slots(
            job.shape.demand, room.plus(allocation.slot for allocation in allocations)
        )

    rank = state.rank(job.shape)
    victims = [
        allocation
        for allocation in state.allocations_on[node.name].values()
        if allocation.job.preemptible
        and not allocation.stopping
        and state.rank(allocation.job.shape) < rank
    ]
    if not slots_without(victims):
        return None
    # Spare first those with the highest priority, then those with the most work to lose.
    victims.sort(key=lambda h: (state.rank(h.job.shape), -h.started_at), reverse=True)
    for spared in list(victims):
        rest = [allocation for allocation in victims if allocation is not spared]
        if slots_without(rest):
            victims = rest
    return Preemption(Place(node, slots_without(victims)[0]), victims)


def plan_claim(state: SchedulerState, job: Job, nodes: Collection[Node]) -> Place | None:
    """The place to keep for a job that only its overtakers still stand in the way of.

    Until then small jobs backfill freely, as the job could not have started anyway. From then on
    nothing new takes what it needs there, so it waits for at most one round of overtakers.
    """
    if job.passed_at is None:
        return None
    best: tuple[tuple[object, ...], Place] | None = None
    for node in nodes:
        free = state.free[node.name]
        allocations = state.allocations_on[node.name].values()
        overtakers = [
            allocation.slot for allocation in allocations if allocation.started_at >= job.passed_at
        ]
        room = free.plus(overtakers)
        if not node.slots(job.shape.demand, room):
            continue
        slot = _nearest_to_free(job, node, free, room)
        cost = (node.name != job.claim, len(overtakers))
        if best is None or cost < best[0]:
            best = (cost, Place(node, slot))
    return best[1] if best else None


def _nearest_to_free(job: Job, node: Node, free: Room, room: Room) -> Slot:
    """Picks the cards with the most free now. Kept cards only get freer, so the pick holds."""
    demand = job.shape.demand
    shares = {
        index: share
        for index, card in enumerate(node.cards)
        if (share := demand.share_of(card))
        and share <= room.gpus[index]
        and index not in node.occupied
    }
    cards = sorted(shares, key=lambda index: shares[index] - free.gpus[index])[: demand.cards]
    return Slot(demand.cpus, demand.memory, tuple(cards), shares[cards[0]] if cards else 0)
