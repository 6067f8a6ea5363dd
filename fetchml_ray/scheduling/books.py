"""The scheduler's state: who waits, who holds what, and what is free."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from fetchml_ray.model.states import Reason
from fetchml_ray.scheduling.capacity import Node, Room, Slot
from fetchml_ray.scheduling.instructions import Stop, Withdraw
from fetchml_ray.scheduling.jobs import Holder, Job, Line, Phase, Shape
from fetchml_ray.scheduling.packing import Packer
from fetchml_ray.scheduling.policy import Policy, Scope, scopes_of


@dataclass
class Usage:
    running: Counter[Scope] = field(default_factory=Counter)
    cpus: Counter[Scope] = field(default_factory=Counter)
    gpus: Counter[Scope] = field(default_factory=Counter)

    def add(self, shape: Shape, slot: Slot, sign: int = 1) -> None:
        for scope in scopes_of(shape.queue, shape.user):
            self.running[scope] += sign
            self.cpus[scope] += sign * slot.cpus
            self.gpus[scope] += sign * slot.gpus

    def copy(self) -> "Usage":
        return Usage(self.running.copy(), self.cpus.copy(), self.gpus.copy())


class Books:
    def __init__(self) -> None:
        self.policy = Policy()
        self.jobs: dict[str, Job] = {}
        self.lines: dict[Shape, Line] = {}
        self.nodes: dict[str, Node] = {}
        self.free: dict[str, Room] = {}
        self.holders: dict[str, Holder] = {}
        self.holders_on: defaultdict[str, dict[str, Holder]] = defaultdict(dict)
        self.usage = Usage()
        self.packer = Packer()
        self.starts = 0
        self.last_served: dict[str, int] = {}

    def rank(self, shape: Shape) -> tuple[int, int]:
        """Higher goes first, and may preempt lower."""
        return self.policy.queue(shape.queue).priority, shape.priority

    def enqueue(self, job: Job) -> None:
        if job.shape not in self.lines:
            self.lines[job.shape] = Line(job.shape)
        line = self.lines[job.shape]
        job.shape = line.shape  # One copy serves a whole line.
        job.phase = Phase.WAITING
        line.add(job)

    def dequeue(self, job: Job) -> None:
        line = self.lines[job.shape]
        line.remove(job)
        if not line.jobs:
            del self.lines[job.shape]

    def add_node(self, node: Node) -> None:
        self.nodes[node.name] = node
        room = node.empty
        for holder in self.holders_on[node.name].values():
            room = room.minus(holder.slot)
        self.free[node.name] = room

    def book(self, job: Job, node: str, slot: Slot) -> Holder:
        self.starts += 1
        self.last_served[job.shape.user] = self.starts
        holder = Holder(job, node, slot, self.starts)
        self.holders[job.id] = self.holders_on[node][job.id] = holder
        self._account(holder, 1)
        return holder

    def move(self, holder: Holder, slot: Slot) -> None:
        self._account(holder, -1)
        holder.slot = slot
        self._account(holder, 1)

    def release(self, holder: Holder) -> None:
        del self.holders[holder.job.id], self.holders_on[holder.node][holder.job.id]
        self._account(holder, -1)

    def stop(self, holder: Holder, reason: Reason) -> list[Stop | Withdraw]:
        job = holder.job
        if holder.stopping:
            return []
        holder.stopping = True
        if job.phase is Phase.RUNNING:
            return [Stop(job.id, job.attempt, reason)]
        job.phase = Phase.WITHDRAWING
        return [Withdraw(job.id, job.attempt)]

    def _account(self, holder: Holder, sign: int) -> None:
        self.usage.add(holder.job.shape, holder.slot, sign)
        if holder.node in self.free:
            self.free[holder.node] = self.free[holder.node].minus(holder.slot, sign)
