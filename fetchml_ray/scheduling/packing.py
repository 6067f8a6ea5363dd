"""Choosing among the places where a job fits: the one that strands the least GPU.

GPU is stranded when it is free but the jobs that this cluster gets cannot use it, because the
pieces are too small or the node has run out of CPU or memory. What jobs the cluster gets is
learned from what has been submitted.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fetchml_ray.scheduling.capacity import Card, Demand, Node, Room, Slot

_KINDS = 64
"""The most common demands stand for all."""
_REFRESH_EVERY = 1024
_CACHE_SIZE = 100_000


class Place(NamedTuple):
    node: Node
    slot: Slot


class Packer:
    def __init__(self) -> None:
        self._seen: Counter[Demand] = Counter()
        self._count = 0
        self._mix: list[tuple[Demand, float]] = []
        self._stranded: dict[tuple[tuple[Card, ...], Room], float] = {}

    def observe(self, demand: Demand) -> None:
        if not demand.cards:
            return
        self._seen[demand] += 1
        self._count += 1
        # A new mix voids the cache, so it is taken ever less often as it settles.
        if self._count < 64 or self._count % min(_REFRESH_EVERY, _floor2(self._count) // 4) == 0:
            self._seen = Counter(dict(self._seen.most_common(16 * _KINDS)))
            common = self._seen.most_common(_KINDS)
            total = sum(count for _, count in common)
            self._mix = [(kind, count / total) for kind, count in common]
            self._stranded.clear()

    def choose(self, demand: Demand, rooms: Iterable[tuple[Node, Room]]) -> Place | None:
        best: tuple[tuple[float, ...], Place] | None = None
        alike = set()
        for node, room in rooms:
            if (state := (room, node.cards, node.features, node.occupied)) in alike:
                continue
            alike.add(state)
            for slot in node.slots(demand, room):
                after = room.minus(slot)
                added = self._stranded_in(node, after) - self._stranded_in(node, room)
                tightest = sum(after.gpus[card] for card in slot.cards)
                cost = (round(added, 3), sum(after.gpus), tightest, after.cpus)
                if best is None or cost < best[0]:
                    best = (cost, Place(node, slot))
        return best[1] if best else None

    def _stranded_in(self, node: Node, room: Room) -> float:
        key = (node.cards, room)
        if key not in self._stranded:
            if len(self._stranded) > _CACHE_SIZE:
                self._stranded.clear()
            usable = sum(weight * _usable(kind, node, room) for kind, weight in self._mix)
            self._stranded[key] = sum(room.gpus) - usable
        return self._stranded[key]


def _usable(demand: Demand, node: Node, room: Room) -> float:
    """How much of the room's GPU is of use to jobs of this kind.

    The next such job can reach every piece that is large enough. A stream of them gets only as far
    as the CPUs and memory last. A mix of kinds lies between the two, so this takes their mean.
    """
    if demand.cpus > room.cpus or demand.memory > room.memory:
        return 0
    reach = pieces = share = 0
    for card, free in zip(node.cards, room.gpus, strict=True):
        if free and (needed := demand.share_of(card)) and needed <= free:
            reach, pieces, share = reach + free, pieces + 1, needed
    if pieces < demand.cards:
        return 0
    jobs = min(room.cpus / (demand.cpus or 1), room.memory / (demand.memory or 1))
    return (reach + min(reach, jobs * share * demand.cards)) / 2


def _floor2(number: int) -> int:
    return 1 << (number.bit_length() - 1)
