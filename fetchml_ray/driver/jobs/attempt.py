"""An attempt, from getting its supervisor to the node's word that it is gone.

The driver may die between any two steps, so each can be repeated.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio

from fetchml_ray.driver.engine import Engine
from fetchml_ray.driver.jobs import messages
from fetchml_ray.driver.jobs.launch_plan import gpu_records, plan_and_record
from fetchml_ray.driver.jobs.lease import Lease
from fetchml_ray.driver.jobs.monitor import Monitor
from fetchml_ray.driver.jobs.prepare import Prepared
from fetchml_ray.driver.jobs.transitions import Transitions, ending_reason
from fetchml_ray.driver.metrics import Metrics
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.driver.nodes.registry import NodeRegistry
from fetchml_ray.driver.tasks import Task as Background
from fetchml_ray.driver.tasks import Tasks, backoff_s, deadline, retrying
from fetchml_ray.model.manifest import Attempt, Manifest, Task, now
from fetchml_ray.model.settings import Settings
from fetchml_ray.model.states import LOSSES, Reason
from fetchml_ray.protocol.calls import ConfirmGone
from fetchml_ray.protocol.cluster import (
    Cluster,
    ClusterError,
    NodeError,
    NodeLost,
    SlotRequest,
    SupervisorLost,
)
from fetchml_ray.protocol.launch import GPU_FAILED, TAKEN_AWAY, Launch, Outcome
from fetchml_ray.scheduling import events, instructions
from fetchml_ray.scheduling.capacity import Slot
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.store.record import Record, RunningTask
from fetchml_ray.store.secrets import Secrets
from fetchml_ray.system.text import cell

_REFUSAL_BACKOFF_S = 5
"""Before a node that did not grant a slot is asked for the like again."""
_SUPERVISOR_TRIES = 3
_WHAT_A_FAILED_GPU_CAUSES = Reason.EXIT_CODE, Reason.START_FAILED, Reason.NODE_LOST
_ONCE_MORE = "its container did not start, so it is tried once more"


@dataclass(frozen=True)
class Attempts:
    cluster: Cluster
    ledger: Ledger
    engine: Engine
    transitions: Transitions
    nodes: NodeRegistry
    secrets: Secrets
    tasks: Tasks
    metrics: Metrics
    settings: Callable[[], Settings]
    _leases: dict[str, Lease] = field(default_factory=dict)
    """By job. They outlast its runner, so that it runs on while the driver cannot write its ledger."""

    def record_start(self, start: instructions.Start, prepared: Prepared) -> None:
        node = prepared.node
        attempt = Attempt(
            number=start.attempt,
            node=node.name,
            node_id=node.machine.id,
            hostname=node.facts.hostname,
            supervisor=supervisor_name(start.job, start.attempt),
            folder=str(node.folder(start.job, start.attempt)),
            placed_at=now(),
        )
        manifest = self.transitions.placed(start.job, attempt)
        ends = [each.finished_at for each in manifest.attempts if each.finished_at]
        waited = (attempt.placed_at - max([manifest.submitted_at, *ends])).total_seconds()
        self.metrics.slot_requested(waited - prepared.seconds)

    def record_launch(self, launch: instructions.Launch, prepared: Prepared) -> None:
        def plan(manifest: Manifest) -> list[RunningTask]:
            attempt, facts = manifest.attempts[-1], prepared.node.facts
            manifest.environment, attempt.prepared_in = prepared.environment, prepared.seconds
            attempt.update_task(0, gpus=gpu_records(facts, launch.slot))
            planned = plan_and_record(manifest, prepared.request, facts, launch.slot)
            lease_s = 0 if prepared.node.machine.is_head else self.settings().node_timeout
            return [RunningTask(slot=launch.slot, launch=planned.encode(), lease_s=lease_s)]

        self.transitions.launched(launch.job, plan)

    async def acquire(self, record: Record, node: Node) -> None:
        """Asks the cluster for the supervisor, and tells the scheduler what came of it."""
        job, attempt = record.manifest.id, record.manifest.attempts[-1]
        request = _slot_request(
            record, attempt.tasks[0], node, self.engine.state.allocations[job].slot
        )
        try:
            with deadline("the request for its slot", self.settings().slot_deadline):
                grant = await self.cluster.create_supervisor(request)
            if node.agent.lost:
                raise NodeLost("its node was lost")
        except ClusterError as error:
            self.metrics.slot_timeouts.inc()
            with self.engine.deciding() as decision:
                self.transitions.note(job, "not_granted", str(error), attempt.number, node.name)
                decision.events.append(events.NotGranted(job, attempt.number))
        else:
            self.transitions.granted(job, 0, grant)

    async def withdraw(self, record: Record) -> None:
        """Removes a supervisor that ran nothing, and puts the job back in the queue."""
        job, attempt = record.manifest.id, record.manifest.attempts[-1]
        for task in attempt.tasks:
            await self._remove(task.supervisor, f"job {job} gave its slot back before it started")
        self.transitions.withdrawn(job)
        self.tasks.spawn(partial(self._ask_again_later, attempt.node))

    async def run(self, record: Record, monitor: Monitor, stop_asked: anyio.Event) -> None:
        """Starts or takes over the attempt, and frees its slot once nothing of it is left.

        While its node is away, that is once its lease must have run out there.
        """
        job, lease = record.manifest.id, self._lease_of(record)
        (task,), outcome = record.manifest.attempts[-1].tasks, None
        relay = self.tasks.spawn(partial(self._relay_stop, job, task, stop_asked))
        try:
            while not outcome and (node := await self.nodes.reach(task, lease.until_stopped_s)):
                with suppress(NodeLost):
                    outcome = await self._see_out(job, node, lease, monitor, stop_asked, relay)
        finally:
            relay.cancel()
        self._leases.pop(job).let_go()
        if not outcome:
            outcome = (monitor.outcome or Outcome(Reason.NODE_LOST))._replace(cleanup_problem=None)
            await self._remove(task.supervisor, self._last_words(job, outcome))
        ended = self.transitions.ended(job, outcome)
        if ended.started_at and ended.finished_at:
            self.metrics.attempt_ended(
                max(0, (ended.finished_at - ended.started_at).total_seconds())
            )

    async def abandon(self, job: str, number: int, name: str, tasks: list[Task]) -> None:
        """Ends whatever there is of an attempt on this node, without using the job's record."""
        if lease := self._leases.pop(job, None):
            lease.let_go()
        for supervisor in [task.supervisor for task in tasks] or [supervisor_name(job, number)]:
            await self._remove(supervisor, f"job {job} failed: the driver could not handle it")
        wait_s = lease.until_stopped_s if lease else lambda: 0
        while (
            node := await self.nodes.reach(tasks[0], wait_s)
            if tasks
            else self.nodes.nodes.get(name)
        ):
            with suppress(NodeLost):
                await self._confirm_gone(job, number, node)
                return

    def _lease_of(self, record: Record) -> Lease:
        job, (task,), (running,) = (
            record.manifest.id,
            record.manifest.attempts[-1].tasks,
            record.running,
        )
        if job not in self._leases:
            launch = Launch.decode(running.launch)
            lease = Lease(
                self.cluster, task.supervisor, launch.folder, running.lease_s, launch.grace
            )
            lease.keep(
                self.tasks,
                lambda: self.settings().node_timeout,
                partial(self.transitions.leased, job),
            )
            self._leases[job] = lease
        return self._leases[job]

    async def _see_out(
        self,
        job: str,
        node: Node,
        lease: Lease,
        monitor: Monitor,
        stop_asked: anyio.Event,
        relay: Background[bool],
    ) -> Outcome:
        """Returns once the node has confirmed that the attempt is gone. Raises NodeLost."""
        record = self.ledger.get(job)
        attempt, outcome = record.manifest.attempts[-1], None
        (task,), (running,) = attempt.tasks, record.running
        reusable, began = False, anyio.current_time()
        if node.machine.id == task.node_id:
            self.cluster.adopt(_slot_request(record, task, node, Slot(*running.slot)))
            started = await self._start(job, task, running.launch, lease)
            await monitor.follow(node)
            # A start or a stop that is still on its way must not reach another job.
            reusable = started and (
                not stop_asked.is_set() or (relay.done.is_set() and await relay.result())
            )
            outcome = monitor.outcome or await self._ask_outcome(job, task, node, attempt.number)
        gone = bool(outcome and not outcome.cleanup_problem)
        reusable &= bool(gone and outcome and outcome.reason not in LOSSES)
        await self._remove(task.supervisor, self._last_words(job, outcome), reusable)
        if not (outcome and gone):
            confirmed = await self._confirm_gone(job, attempt.number, node)
            outcome = outcome._replace(cleanup_problem=None) if outcome else confirmed
        return await self._whose_fault(outcome, record.manifest, node, running.slot[2], began)

    async def _start(self, job: str, task: Task, encoded: str, lease: Lease) -> bool:
        """Returns whether it worked at the first try. If not, the node's report tells whether it runs."""
        known, errors = self.settings().secret_env | self.secrets.get(job), list[BaseException]()
        launch = Launch.decode(encoded)
        secrets = {name: known.get(name, "") for name in launch.secrets}
        try:
            async for trying in retrying(_SUPERVISOR_TRIES, errors.append):
                with trying, deadline("starting it"):
                    if end := await lease.first_end():
                        encoded = launch._replace(lease_until=end).encode()
                    # A job that was cancelled before an earlier driver got this far must not start.
                    if self.ledger.get(job).stop:
                        return False
                    await self.cluster.start_task(task.supervisor, encoded, secrets)
        except SupervisorLost:
            return False
        except ClusterError as error:
            self.transitions.note(
                job, "error", f"its supervisor's start failed: {error}", node=task.node
            )
        return not errors

    async def _relay_stop(self, job: str, task: Task, stop_asked: anyio.Event) -> bool:
        """Passes a request to stop on. Returns whether the supervisor took it at the first try.

        For a node that is out of reach it keeps trying, so that the job still gets its grace period.
        """
        await stop_asked.wait()
        reason, tries, refusals = self.ledger.get(job).stop or Reason.CANCELLED, 0, 0
        while True:
            tries += 1
            try:
                with deadline("stopping it"):
                    await self.cluster.stop_task(task.supervisor, reason.value)
                return tries == 1
            except SupervisorLost:
                return False
            except ClusterError as error:
                refusals = 0 if self.nodes.is_unreachable(task.node) else refusals + 1
                if refusals >= _SUPERVISOR_TRIES:
                    message = f"its supervisor does not take the stop, so it is killed: {error}"
                    self.transitions.note(job, "error", message, node=task.node)
                    await self._remove(task.supervisor, f"job {job}: {message}")
                    return False
            await anyio.sleep(backoff_s(tries, longest=5))

    async def _ask_outcome(self, job: str, task: Task, node: Node, number: int) -> Outcome | None:
        with suppress(ClusterError), deadline("asking its supervisor", 15):
            text = await self.cluster.task_outcome(task.supervisor, str(node.folder(job, number)))
            return Outcome.decode(text) if text else None
        return None

    async def _remove(self, supervisor: str, last_words: str, reusable: bool = False) -> None:
        async for trying in retrying():
            with trying, deadline("removing a supervisor"):
                await self.cluster.remove_supervisor(supervisor, last_words, reusable)

    async def _confirm_gone(self, job: str, number: int, node: Node) -> Outcome:
        """Tries until the node confirms it, or raises NodeLost. Meanwhile the node gets no new job."""

        async def confirm() -> Outcome:
            outcome = await node.call(ConfirmGone(node.folder(job, number)))
            if outcome.cleanup_problem:
                raise NodeError(outcome.cleanup_problem)
            return outcome

        def stuck(error: BaseException) -> None:
            node.health.slot_stuck(job, cell(error))
            self.transitions.note(
                job, "error", f"it cannot be cleared away: {error}", number, node.name
            )

        try:
            return await retrying(on_error=stuck)(confirm)
        finally:
            node.health.slot_stuck(job, None)

    async def _whose_fault(
        self, outcome: Outcome, manifest: Manifest, node: Node, cards: tuple[int, ...], began: float
    ) -> Outcome:
        """An attempt that a sick node could not start or keep costs the job no retry."""
        *earlier, attempt = manifest.attempts
        if outcome.detail == TAKEN_AWAY:  # The job must not be placed there again.
            with suppress(ClusterError):
                await self.nodes.refresh()
        if outcome.reason is Reason.PREEMPTED and node.health.leaving:
            return outcome._replace(detail=outcome.detail or TAKEN_AWAY)
        if outcome.reason in _WHAT_A_FAILED_GPU_CAUSES and cards:
            await self.nodes.check_gpus(node)
            if fault := next(filter(None, map(node.failed.get, cards)), None):
                return outcome._replace(reason=Reason.NODE_LOST, detail=f"{GPU_FAILED}: {fault}")
        if outcome.reason not in (Reason.START_FAILED, Reason.SUPERVISOR_LOST):
            return outcome
        if node.machine.id != attempt.node_id and outcome.reason is Reason.SUPERVISOR_LOST:
            return Outcome(Reason.NODE_LOST, detail="Ray was restarted")
        problem = await node.health.check(sandbox=True)
        if outcome.reason is Reason.START_FAILED:  # Word of that may come after the node is well.
            problem = problem or node.health.fault_since(began)
        if problem:
            detail = f"its node {node.name} was set aside: {problem}"
            return outcome._replace(reason=Reason.NODE_LOST, detail=detail)
        # An engine may fail for too short a time for any check to see it.
        if outcome.engine_failed and not (earlier and _ONCE_MORE in (earlier[-1].message or "")):
            detail = f"{_ONCE_MORE}: {outcome.detail}"
            return outcome._replace(reason=Reason.SUPERVISOR_LOST, detail=detail)
        return outcome

    def _last_words(self, job: str, outcome: Outcome | None) -> str:
        """What the supervisor's page and log in Ray's dashboard end with."""
        record, outcome = self.ledger.get(job), outcome or Outcome(Reason.SUPERVISOR_LOST)
        reason, manifest = ending_reason(record, outcome), record.manifest
        how = (
            f"ended ({reason}): {messages.cause(manifest, reason, outcome)}"
            if reason
            else "succeeded"
        )
        return f"job {job}, attempt {len(manifest.attempts)}, {how}"

    async def _ask_again_later(self, node: str) -> None:
        await anyio.sleep(_REFUSAL_BACKOFF_S)
        self.engine.feed(events.RefusalExpired(node))


def supervisor_name(job: str, attempt: int) -> str:
    return f"{job}.{attempt}"


def _slot_request(record: Record, task: Task, node: Node, slot: Slot) -> SlotRequest:
    manifest = record.manifest
    reuse = manifest.sweep if record.reuse else None
    cards = {gpu.ray_id: f"GPU {gpu.index} ({gpu.model})" for gpu in node.facts.gpus}
    title = f"{manifest.name} ({reuse or manifest.id}) on {node.name}"
    return SlotRequest(task.supervisor, title, node.machine.id, slot, cards, reuse)
