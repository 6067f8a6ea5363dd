"""Asking a node for one report on all of its running tasks, again and again."""

from typing import Protocol

import anyio

from fetchml_ray.driver.log import about
from fetchml_ray.driver.nodes.client import AgentClient
from fetchml_ray.driver.tasks import backoff_s
from fetchml_ray.protocol.calls import Report
from fetchml_ray.protocol.cluster import NodeLost
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.protocol.report import TaskQuery, TaskReport


class Follower(Protocol):
    """Follows one task. Its methods keep their errors to themselves."""

    def interval_s(self) -> float:
        """How soon it wants its next report."""

    def query(self) -> TaskQuery: ...

    def take(self, report: TaskReport) -> None: ...


class Reports:
    def __init__(self, agent: AgentClient, facts: NodeFacts) -> None:
        self._agent, self._facts = agent, facts
        self._followers: dict[Follower, anyio.Event] = {}
        self._wake = anyio.Event()
        self._call, self._due = anyio.CancelScope(), 0.0

    async def follow(self, follower: Follower) -> None:
        """Hands it the reports on its task, and returns once the task's keeper is gone."""
        if not self._agent.lost:
            ended = self._followers[follower] = anyio.Event()
            self._wake.set()
            # The call under way knows nothing of this task, and would not answer when it ends.
            if anyio.current_time() < self._due:
                self._call.cancel()
            try:
                await ended.wait()
            finally:
                del self._followers[follower]
        if self._agent.lost:
            raise NodeLost("the node was lost")

    def close(self) -> None:
        """Wakes everyone, once the node is lost."""
        for event in (self._wake, *self._followers.values()):
            event.set()

    async def run(self) -> None:
        failures, last = 0, 0.0
        while not self._agent.lost:
            followers = [each for each, ended in self._followers.items() if not ended.is_set()]
            if not followers:
                self._wake = anyio.Event()
                await self._wake.wait()
                last = anyio.current_time()
                continue
            self._due = last + min(each.interval_s() for each in followers)
            try:
                with anyio.CancelScope() as self._call:
                    await self._ask(followers, max(0, self._due - anyio.current_time()))
                    failures, last = 0, anyio.current_time()
            except Exception as error:
                failures += 1
                if failures == 1:
                    about(node=self._facts.name).warning("its report failed: %s", error)
                await anyio.sleep(backoff_s(failures, longest=10))

    async def _ask(self, followers: list[Follower], wait_s: float) -> None:
        queries = [each.query() for each in followers]
        answer = await self._agent.call(Report(self._facts.work, queries, wait_s))
        for follower, report in zip(followers, answer.tasks, strict=True):
            if ended := self._followers.get(follower):
                follower.take(report)
                if report.keeper_gone:
                    ended.set()
