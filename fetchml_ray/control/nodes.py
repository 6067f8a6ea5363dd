"""Which nodes there are, and what each can do."""

import asyncio
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from fetchml_ray.agent.attempt.leftovers import clear_leftovers
from fetchml_ray.agent.probe.machine import probe_for_home
from fetchml_ray.agent.probe.mounts import offered_paths
from fetchml_ray.agent.probe.occupied import occupied_cards
from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.control.cluster import NODE_FAULTS, Cluster, Machine, NodeLost
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.meters import Meters
from fetchml_ray.model.errors import FetchError, NotFound
from fetchml_ray.model.manifest import Attempt
from fetchml_ray.model.settings import Hardware
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.scheduling.capacity import Card, Node
from fetchml_ray.scheduling.events import CardsOccupied, FeaturesChanged, NodeDown, NodeUp
from fetchml_ray.system.units import to_units

_RETRY_JOIN = 15

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    cluster: Cluster
    machine: Machine
    facts: NodeFacts
    content: BlobStore
    """Where this node keeps code. The head reads the home's own store."""
    meters: Meters

    @property
    def name(self) -> str:
        return self.facts.name

    async def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.cluster.call(self.machine.id, function, *args, **kwargs)

    def moving(self, direction: str, size: int) -> AbstractContextManager[None]:
        self.meters.add("transfer_bytes", size, direction=direction)
        return self.meters.timing("transfer_seconds", direction=direction)


def name_words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", text.lower()))


def node_of(facts: NodeFacts, cpus: float, memory: int) -> Node:
    cards = tuple(Card(gpu.memory, name_words(f"{gpu.vendor} {gpu.model}")) for gpu in facts.gpus)
    return Node(facts.name, to_units(cpus), memory, cards, facts.features)


class Nodes:
    def __init__(self, context: Context, probed: dict[str, NodeFacts]) -> None:
        self._context = context
        self._probed = probed
        """By node id. It outlasts a reload, when a full disk may spoil a new probe."""
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._listed = asyncio.Event()
        self.members: dict[str, Member] = {}
        self.paths: set[str] = set()
        """What jobs have asked to mount."""
        self.problems: dict[str, str] = {}
        """Why a machine of the cluster is not a member, by node id."""

    async def join_all(self) -> None:
        """Returns once the head is a member. The others join in the background."""
        machines = await self._context.cluster.machines()
        head = next(machine for machine in machines if machine.is_head)
        await self._join(head, [machine.id for machine in machines])
        await self.refresh()
        self._listed.set()

    async def refresh(self) -> None:
        machines = await self._context.cluster.machines()
        live = [machine.id for machine in machines]
        for member in [m for m in self.members.values() if m.machine.id not in live]:
            del self.members[member.name]
            self._context.feed(NodeDown(member.name))
        self.problems = {id: problem for id, problem in self.problems.items() if id in live}
        known = {member.machine.id for member in self.members.values()} | self._joining.keys()
        for machine in machines:
            if machine.id not in known:
                self._joining[machine.id] = self._context.spawn(self._try_join(machine, live))

    async def settle(self, timeout: float = 60) -> None:
        """Waits until each machine that is in the cluster now is a member or has a problem."""
        await self.refresh()
        await self._context.until(
            lambda: self._joining.keys() <= self.problems.keys(), timeout, 0.1
        )

    async def reach(self, attempt: Attempt) -> Member | None:
        """The node of an attempt, under a new id if Ray was restarted. None if it is lost."""
        await self._listed.wait()
        while attempt.node not in self.members and attempt.node_id in self._joining:
            await asyncio.sleep(0.1)
        return self.members.get(attempt.node)

    async def check_gpus(self) -> None:
        """An idle worker node is left alone, since asking it would keep the autoscaler from removing it."""
        wanted = any(shape.demand.cards for shape in self._context.scheduler.state.lines)
        members = [member for member in self.members.values() if wanted or member.machine.is_head]
        await asyncio.gather(*map(self.check_gpus_of, members))

    def want(self, features: Iterable[str]) -> set[str]:
        """Notes the paths among them, and returns those."""
        paths = {name.removeprefix("mount:") for name in features if name.startswith("mount:")}
        self.paths |= paths
        return paths

    async def check_paths(self) -> None:
        for member in list(self.members.values()):
            with suppress(*NODE_FAULTS):
                self._context.feed(FeaturesChanged(member.name, await self._features(member)))

    async def check_awaited_paths(self) -> None:
        if any(self.want(shape.demand.features) for shape in self._context.scheduler.state.lines):
            await self.check_paths()

    async def _features(self, member: Member) -> frozenset[str]:
        context, found = self._context, []
        if self.paths:
            private = [member.facts.work.path.parent.parent]
            found = await member.call(
                offered_paths, list(self.paths), context.settings.mount_roots, private
            )
        return member.facts.features | {f"mount:{path}" for path in found}

    def named(self, word: str) -> str:
        """A node by its name, or by a prefix of its name or Ray id that fits no other."""
        fitting = [
            name
            for name, member in self.members.items()
            if word and (name.startswith(word) or member.machine.id.startswith(word))
        ]
        if len(fitting) != 1:
            raise NotFound(
                f"{word!r} does not name one node; choose from: {', '.join(self.members)}"
            )
        return fitting[0]

    async def _try_join(self, machine: Machine, live: list[str]) -> None:
        try:
            await self._join(machine, live)
            self.problems.pop(machine.id, None)
        except NodeLost:
            pass
        except (FetchError, OSError) as error:
            log.warning("node %s cannot run jobs: %s", machine.id, error)
            self.problems[machine.id] = str(error)
            await asyncio.sleep(_RETRY_JOIN)
        finally:
            del self._joining[machine.id]

    async def _join(self, machine: Machine, live: list[str]) -> None:
        context, cluster = self._context, self._context.cluster
        if machine.id not in self._probed:
            # The home's word on hardware is about the machine that it is on.
            base: Path | None = context.home.node if machine.is_head else None
            hardware = context.settings.hardware() if machine.is_head else Hardware()
            self._probed[machine.id] = await cluster.call(
                machine.id,
                probe_for_home,
                base,
                context.home.id,
                machine.id,
                live,
                hardware,
                machine.gpus,
            )
        facts = self._probed[machine.id]
        content = context.content if machine.is_head else facts.work.content
        member = Member(cluster, machine, facts, content, context.meters)
        await member.call(clear_leftovers, facts, context.ledger.uncollected())
        node = node_of(facts, machine.cpus, machine.memory)
        node.occupied = await _occupied(member)
        node.features = await self._features(member)
        self.members[facts.name] = member
        context.feed(NodeDown(facts.name), NodeUp(node))

    async def check_gpus_of(self, member: Member) -> None:
        try:
            occupied = await _occupied(member)
        except NODE_FAULTS:
            return
        node = self._context.scheduler.state.nodes.get(member.name)
        if node and node.occupied != occupied:
            self._context.feed(CardsOccupied(member.name, occupied))


async def _occupied(member: Member) -> frozenset[int]:
    if not any(gpu.vendor == "nvidia" and gpu.uuid for gpu in member.facts.gpus):
        return frozenset()
    return await member.call(occupied_cards, member.facts.work, member.facts.gpus)
