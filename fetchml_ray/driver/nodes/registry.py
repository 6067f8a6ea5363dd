"""Which nodes there are: joining them, losing them, and telling the scheduler."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.bucket import Storage
from fetchml_ray.driver.engine import Engine
from fetchml_ray.driver.log import about
from fetchml_ray.driver.nodes.client import AgentClient
from fetchml_ray.driver.nodes.health import Health
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.driver.nodes.reports import Reports
from fetchml_ray.driver.tasks import Tasks, backoff_s, deadline
from fetchml_ray.model.errors import NotFound, TryAgain
from fetchml_ray.model.home import Home
from fetchml_ray.model.manifest import Task
from fetchml_ray.model.settings import Hardware, Settings
from fetchml_ray.protocol import calls
from fetchml_ray.protocol.cluster import Cluster, ClusterError, Machine, NodeError
from fetchml_ray.scheduling import events
from fetchml_ray.system.text import cell

_JOIN_TRIES_AWAITED = 3


@dataclass
class Joining:
    """A machine of the cluster that has not been probed successfully yet."""

    agent: AgentClient
    is_head: bool
    failures: int = 0
    problem: str | None = None


class NodeRegistry:
    def __init__(
        self,
        home: Home,
        cluster: Cluster,
        engine: Engine,
        tasks: Tasks,
        settings: Callable[[], Settings],
        jobs_with_files: Callable[[], list[str]],
    ) -> None:
        self._home, self._cluster, self._engine, self._tasks = home, cluster, engine, tasks
        self._settings, self._jobs_with_files = settings, jobs_with_files
        self._listing = anyio.Lock()
        self._listed, self._head_address = False, "127.0.0.1"
        self.nodes: dict[str, Node] = {}
        self.joining: dict[str, Joining] = {}
        """By the cluster's id."""

    def announcements(self) -> list[events.NodeUp]:
        """Tells a new scheduler of every node."""
        return [events.NodeUp(node.capacity()) for node in self.nodes.values()]

    async def refresh(self) -> None:
        """Drops the nodes that the cluster has given up, and starts joining new ones."""
        async with self._listing:
            with deadline("listing the cluster's nodes"):
                machines = await self._cluster.machines()
        live = [machine.id for machine in machines]
        self._head_address = next((m.address for m in machines if m.is_head), self._head_address)
        for node in [node for node in self.nodes.values() if node.machine.id not in live]:
            self._drop(node)
        for id in self.joining.keys() - live:
            self.joining.pop(id).agent.close()
        known = {node.machine.id for node in self.nodes.values()} | self.joining.keys()
        for machine in machines:
            if machine.id not in known:
                self.joining[machine.id] = joining = Joining(
                    AgentClient(self._cluster, machine.id), machine.is_head
                )
                self._tasks.spawn(partial(self._keep_joining, machine, joining, live))
        self._listed = True

    async def settle(self, timeout: float = 60) -> None:
        """Waits until each machine that is in the cluster now has joined, or has a problem."""
        with suppress(ClusterError):
            await self.refresh()
        await self._engine.until(
            lambda: all(each.problem for each in self.joining.values()), timeout, 0.1
        )

    def head_is_settled(self) -> bool:
        """Whether the head has joined, or has a problem."""
        return all(each.problem for each in self.joining.values() if each.is_head)

    async def reach(self, task: Task) -> Node | None:
        """The node of a task, under a new id if Ray was restarted. None if it is lost."""

        def is_known() -> bool:
            trying = any(each.failures < _JOIN_TRIES_AWAITED for each in self.joining.values())
            undecided = not self._listed or trying or task.node_id in self.joining
            return task.node in self.nodes or not undecided

        await self._engine.until(is_known, math.inf)
        return self.nodes.get(task.node)

    def named(self, word: str) -> str:
        """A node by its name, or by a prefix of its name or Ray id that fits no other."""
        fitting = [
            name
            for name, node in self.nodes.items()
            if word and (name.startswith(word) or node.machine.id.startswith(word))
        ]
        if len(fitting) != 1:
            raise NotFound(f"{word!r} does not name one node; choose from: {', '.join(self.nodes)}")
        return fitting[0]

    async def check_mounts(self, features: Iterable[str]) -> list[str]:
        """Asks every node about the mounts among these features. Returns what could not be found out."""
        paths = sorted(
            {name.removeprefix("mount:") for name in features if name.startswith("mount:")}
        )
        problems = []

        async def check(node: Node, path: str) -> None:
            private = [node.facts.work.path.parent.parent]
            try:
                offered = await node.call(
                    calls.CheckMount(path, self._settings().mount_roots, private)
                )
            except ClusterError as error:
                problems.append(f"{path} could not be looked at on {node.name} ({error})")
                return
            if offered != (path in node.mounts):
                node.mounts.symmetric_difference_update({path})
                self._tell(node, events.FeaturesChanged(node.name, node.features))

        async with anyio.create_task_group() as group:
            for node in self.nodes.values():
                for path in paths:
                    group.start_soon(check, node, path)
        return problems

    async def check_awaited_mounts(self) -> None:
        lines = self._engine.state.lines
        await self.check_mounts(name for shape in lines for name in shape.demand.features)

    async def check_gpus(self, node: Node) -> None:
        """Finds out which of the node's cards someone else is using."""
        if any(gpu.vendor == "nvidia" and gpu.uuid for gpu in node.facts.gpus):
            with suppress(ClusterError):
                found = await node.call(calls.FindOccupiedGpus(node.facts.work, node.facts.gpus))
                if found != node.occupied:
                    node.occupied.symmetric_difference_update(found ^ node.occupied)
                    self._tell(node, events.CardsOccupied(node.name, found))

    async def _watch_gpus(self, node: Node) -> None:
        while not node.agent.lost:
            await anyio.sleep(2)
            if node.machine.is_head or any(
                shape.demand.cards for shape in self._engine.state.lines
            ):
                await self.check_gpus(node)

    async def _keep_joining(self, machine: Machine, joining: Joining, live: list[str]) -> None:
        while not joining.agent.lost:
            try:
                node = await self._probe(machine, joining.agent, live)
            except Exception as error:
                if cell(error) != joining.problem:
                    about(node=machine.id[:8]).warning("it cannot run jobs: %s", error)
                joining.failures, joining.problem = joining.failures + 1, cell(error)
                await anyio.sleep(backoff_s(joining.failures, longest=15))
                continue
            if self.joining.pop(machine.id, None):
                self._add(node)
            return

    async def _probe(self, machine: Machine, agent: AgentClient, live: list[str]) -> Node:
        # The home's word on hardware is about the machine that it is on.
        base = self._home.node if machine.is_head else None
        hardware = self._settings().hardware() if machine.is_head else Hardware()
        probe = calls.Probe(base, self._home.id, machine.id, live, hardware, machine.gpus)
        facts = await agent.call(probe)
        try:
            ran = await agent.call(calls.ClearLeftovers(facts, self._jobs_with_files(), True))
        except NodeError as error:
            about(node=facts.name).warning("what earlier jobs left could not be removed: %s", error)
            ran = []

        def on_health(problem: str | None) -> None:
            if not agent.lost:
                text = f"it is set aside: {problem}" if problem else "it is well again"
                about(node=facts.name).warning("%s", text)
                self._tell(node, events.NodeHealthChanged(facts.name, problem))

        content = (
            BlobStore(self._home.content, Storage(self._home.storage_keys))
            if machine.is_head
            else facts.work.content
        )
        health = Health(agent, facts, self._settings, on_health)
        reports = Reports(agent, facts)
        node = Node(machine, facts, content, agent, health, reports, self._head_address)
        node.leftovers.update(ran)
        await self.check_gpus(node)
        return node

    def _add(self, node: Node) -> None:
        if earlier := self.nodes.get(node.name):
            self._drop(earlier)
        self.nodes[node.name] = node
        about(node=node.name).info("it has joined")
        self._tell(node, events.NodeUp(node.capacity()))
        self._tasks.spawn(node.reports.run)
        self._tasks.spawn(partial(node.health.watch, even_when_idle=node.machine.is_head))
        self._tasks.spawn(partial(self._watch_gpus, node))
        self._tasks.spawn(self.check_awaited_mounts)

    def _drop(self, node: Node) -> None:
        about(node=node.name).warning("it is lost")
        self._tell(node, events.NodeDown(node.name))
        del self.nodes[node.name]
        node.agent.close()
        node.reports.close()

    def _tell(self, node: Node, event: events.Event) -> None:
        if self.nodes.get(node.name) is node:
            with suppress(TryAgain):  # Recovery asks for `announcements` itself.
                self._engine.feed(event)
