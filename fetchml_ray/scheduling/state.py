"""The scheduler's state: waiting jobs, allocations and free capacity."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from fetchml_ray.model.states import Reason
from fetchml_ray.scheduling.capacity import Node, Room, Slot
from fetchml_ray.scheduling.instructions import Stop, Withdraw
from fetchml_ray.scheduling.jobs import Allocation, Job, Line, Phase, Shape
from fetchml_ray.scheduling.packing import Packer
from fetchml_ray.scheduling.policy import Policy, Scope, scopes_of


@dataclass
class Usage:
    """The running jobs, CPUs and GPUs that count against each scope's limits."""

    running: Counter[Scope] = field(default_factory=Counter)
    cpus: Counter[Scope] = field(default_factory=Counter)
    gpus: Counter[Scope] = field(default_factory=Counter)

    def add(self, shape: Shape, slots: Collection[Slot], sign: int = 1) -> None:
        """Counts one job that holds these slots."""
        cpus, gpus = sum(slot.cpus for slot in slots), sum(slot.gpus for slot in slots)
        for scope in scopes_of(shape.queue, shape.user):
            self.running[scope] += sign
            self.cpus[scope] += sign * cpus
            self.gpus[scope] += sign * gpus

    def copy(self) -> "Usage":
        return Usage(self.running.copy(), self.cpus.copy(), self.gpus.copy())


class SchedulerState:
    def __init__(self) -> None:
        self.policy = Policy()
        self.jobs: dict[str, Job] = {}
        self.lines: dict[Shape, Line] = {}
        self.nodes: dict[str, Node] = {}
        self.free: dict[str, Room] = {}
        self.allocations: dict[str, Allocation] = {}
        self.allocations_on: defaultdict[str, dict[str, Allocation]] = defaultdict(dict)
        self.usage = Usage()
        self.packer = Packer()
        self.starts = 0
        self.last_served: dict[str, int] = {}
        self.recent_use: dict[str, tuple[int, int]] = {}

    def rank(self, shape: Shape) -> tuple[int, int]:
        """Returns (queue priority, job priority). A higher rank goes first, and may preempt."""
        return self.policy.queue(shape.queue).priority, shape.priority

    def enqueue(self, job: Job) -> None:
        if job.shape not in self.lines:
            self.lines[job.shape] = Line(job.shape)
        line = self.lines[job.shape]
        job.shape = line.shape  # The jobs of a line share one Shape object.
        job.phase = Phase.WAITING
        line.add(job)

    def dequeue(self, job: Job) -> None:
        line = self.lines[job.shape]
        line.remove(job)
        if not line.jobs:
            del self.lines[job.shape]

    def add_node(self, node: Node) -> None:
        """Adds or replaces a node, subtracting its existing allocations from its free capacity."""
        self.nodes[node.name] = node
        room = node.empty
        for allocation in self.allocations_on[node.name].values():
            room = room.minus(allocation.slots[node.name])
        self.free[node.name] = room

    def book(self, job: Job, slots: dict[str, Slot]) -> Allocation:
        """Allocates a slot on each of these nodes to a job."""
        self.starts += 1
        self.last_served[job.shape.user] = self.starts
        allocation = self.allocations[job.id] = Allocation(job, slots, self.starts)
        self._account(allocation, 1)
        return allocation

    def move(self, allocation: Allocation, slots: dict[str, Slot]) -> None:
        """Gives an allocation other slots, or fewer."""
        self._account(allocation, -1)
        allocation.slots = slots
        self._account(allocation, 1)

    def reshape(self, allocation: Allocation, shape: Shape) -> None:
        self._account(allocation, -1)
        allocation.job.shape = shape
        self._account(allocation, 1)

    def release(self, allocation: Allocation) -> None:
        del self.allocations[allocation.job.id]
        self._account(allocation, -1)

    def stop(self, allocation: Allocation, reason: Reason) -> list[Stop | Withdraw]:
        """Marks an allocation as stopping, and returns the instruction for that, the first time."""
        job = allocation.job
        if allocation.stopping:
            return []
        allocation.stopping = True
        if job.phase is Phase.RUNNING:
            return [Stop(job.id, job.attempt, reason)]
        job.phase = Phase.WITHDRAWING
        return [Withdraw(job.id, job.attempt)]

    def _account(self, allocation: Allocation, sign: int) -> None:
        self.usage.add(allocation.job.shape, allocation.slots.values(), sign)
        for node, slot in allocation.slots.items():
            if sign > 0:
                self.allocations_on[node][allocation.job.id] = allocation
            else:
                del self.allocations_on[node][allocation.job.id]
            if node in self.free:
                self.free[node] = self.free[node].minus(slot, sign)
