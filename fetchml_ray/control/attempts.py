"""An attempt from its commit to the node's word that it is gone. A crash may come between any two steps."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone

from fetchml_ray.control.cluster import NodeLost, SlotRequest, Supervisor, SupervisorLost
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.launching import gpu_records, launch_for
from fetchml_ray.control.mirroring import Mirrors
from fetchml_ray.control.nodes import Member, Nodes
from fetchml_ray.control.preparation import Preparations
from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.manifest import Attempt, now
from fetchml_ray.model.states import Reason, State
from fetchml_ray.protocol.launch import Launch, Outcome
from fetchml_ray.runner.reaper import confirm_gone
from fetchml_ray.scheduling import events, instructions
from fetchml_ray.scheduling.capacity import Slot

_REST = 5
"""Seconds before a node that did not grant a slot is asked for the like again."""


@dataclass
class _Live:
    acquiring: asyncio.Task[None] | None = None
    stop_asked: asyncio.Event = field(default_factory=asyncio.Event)


class Attempts:
    def __init__(self, context: Context, nodes: Nodes, prepared: Preparations, mirrors: Mirrors):
        self._context = context
        self._nodes = nodes
        self._prepared = prepared
        self._mirrors = mirrors
        self._live: dict[str, _Live] = {}

    def journal_start(self, start: instructions.Start) -> None:
        member = self._nodes.members[start.node]
        attempt = Attempt(
            number=start.attempt,
            node=start.node,
            node_id=member.machine.id,
            hostname=member.facts.hostname,
            supervisor=f"{start.job}.{start.attempt}",
            placed_at=now(),
        )
        with self._context.ledger.edit(start.job) as record:
            earlier = record.manifest.attempts
            since = (earlier and earlier[-1].finished_at) or record.manifest.submitted_at
            earlier.append(attempt)
        waited = (attempt.placed_at - since).total_seconds() - self._prepared.result(
            start.job, start.node
        ).seconds
        self._context.meters.add("slot_requests")
        self._context.meters.add("slot_waits", waited > 1)
        self._context.meters.add("slot_wait_seconds", max(0, waited))

    def journal_launch(self, order: instructions.Launch) -> None:
        with self._context.ledger.edit(order.job) as record:
            manifest, attempt = record.manifest, record.manifest.attempts[-1]
            facts = self._nodes.members[attempt.node].facts
            prepared = self._prepared.result(order.job, attempt.node)
            manifest.environment, attempt.prepared_in = prepared.environment, prepared.seconds
            launch = launch_for(manifest, prepared.order, facts, order.slot)
            record.launch, record.slot = launch.encode(), order.slot
            attempt.started_at, attempt.gpus = now(), gpu_records(facts, order.slot)
            manifest.started_at = manifest.started_at or attempt.started_at
            manifest.state, manifest.reason, manifest.message = State.RUNNING, None, None

    def start(self, start: instructions.Start) -> None:
        work = self._acquire(start, self._nodes.members[start.node])
        self._live[start.job] = _Live(self._context.spawn(work))

    def launch(self, job: str) -> None:
        self._context.spawn(self._watch(job, self._live[job]))

    def adopt(self, job: str, stopping: bool) -> None:
        """Takes over an attempt that an earlier driver launched, or was about to."""
        self._live[job] = _Live()
        if stopping:
            self.stop(job)
        self.launch(job)

    def withdraw(self, job: str, number: int) -> None:
        self._context.spawn(self._withdraw(job, number, self._live.pop(job)))

    def stop(self, job: str) -> None:
        self._live[job].stop_asked.set()

    def _request(self, job: str, member: Member, slot: Slot) -> SlotRequest:
        record = self._context.ledger.get(job)
        manifest, reuse = record.manifest, record.manifest.sweep if record.reuse else None
        name, title = manifest.attempts[-1].supervisor, f"{manifest.name} ({reuse or job})"
        gpu_ids = tuple(gpu.ray_id for gpu in member.facts.gpus)
        return SlotRequest(name, title, member.machine.id, slot, gpu_ids, reuse)

    async def _acquire(self, start: instructions.Start, member: Member) -> None:
        context = self._context
        request = self._request(start.job, member, start.slot)
        grant = await context.cluster.create_supervisor(request, context.settings.slot_deadline)
        if grant is None:
            context.meters.add("slot_timeouts")
            context.feed(events.NotGranted(start.job, start.attempt))
            return
        with context.deciding() as pending, context.ledger.edit(start.job) as record:
            attempt = record.manifest.attempts[-1]
            attempt.supervisor = grant.name
            attempt.supervisor_pid = grant.pid
            attempt.actor_id = grant.actor_id
            if self._nodes.members.get(start.node) is member:
                pending.append(events.Granted(start.job, start.attempt, grant.cards))
            else:
                pending.append(events.NotGranted(start.job, start.attempt))

    async def _withdraw(self, job: str, number: int, live: _Live) -> None:
        context = self._context
        if live.acquiring:
            live.acquiring.cancel()
            await asyncio.wait([live.acquiring])
        await context.cluster.remove_supervisor(
            context.ledger.get(job).manifest.attempts[-1].supervisor
        )
        with context.deciding() as pending, context.ledger.edit(job) as record:
            node = record.manifest.attempts.pop().node
            pending.append(events.Withdrawn(job, number))
        await asyncio.sleep(_REST)
        context.feed(events.RefusalExpired(node))

    async def _watch(self, job: str, live: _Live) -> None:
        context = self._context
        record = context.ledger.get(job)
        attempt = record.manifest.attempts[-1]
        assert record.launch and record.slot
        member = await self._nodes.reach(attempt)
        supervisor = await context.cluster.find_supervisor(attempt.supervisor)
        outcome = None
        if supervisor:
            if member and not live.acquiring:
                context.cluster.adopt(self._request(job, member, Slot(*record.slot)))
            with self._mirrors.following(record.manifest, member):
                outcome = await self._supervise(job, supervisor, Launch.decode(record.launch), live)
        await context.cluster.remove_supervisor(attempt.supervisor, reusable=outcome is not None)
        outcome = outcome or await self._reap(job, attempt, member)
        del self._live[job]
        with context.deciding() as pending, context.ledger.edit(job) as record:
            # A job that was told to stop was going to end anyway, so losing it costs it nothing.
            lost = outcome.reason in (Reason.SUPERVISOR_LOST, Reason.NODE_LOST)
            reason = record.cancel or (lost and record.stop) or outcome.reason
            ended = record.manifest.attempts[-1]
            ended.reason, ended.exit_code, ended.message = reason, outcome.exit_code, outcome.detail
            at = outcome.finished_at
            ended.finished_at = datetime.fromtimestamp(at, timezone.utc) if at else now()
            context.meters.ran_for(
                max(0, (ended.finished_at - (ended.started_at or ended.placed_at)).total_seconds())
            )
            if outcome.log_problem:
                record.manifest.notice(f"attempt {ended.number}: {outcome.log_problem}")
            record.launch = record.slot = record.stop = None
            pending.append(events.Ended(job, ended.number, reason))

    async def _supervise(
        self, job: str, supervisor: Supervisor, launch: Launch, live: _Live
    ) -> Outcome | None:
        async def relay_stop() -> None:
            await live.stop_asked.wait()
            with suppress(SupervisorLost):
                await supervisor.stop(self._context.ledger.get(job).stop or Reason.CANCELLED)

        with suppress(SupervisorLost):
            secrets = self._context.secrets.get(job)
            await supervisor.start(launch, {name: secrets[name] for name in launch.secrets})
            relay = self._context.spawn(relay_stop())
            try:
                return await supervisor.wait()
            finally:
                relay.cancel()
        return None

    async def _reap(self, job: str, attempt: Attempt, member: Member | None) -> Outcome:
        """The slot stays held until this returns."""
        while member:
            try:
                found = await member.call(
                    confirm_gone, member.facts.work.attempt(job, attempt.number)
                )
            except NodeLost:
                break
            except (FetchError, OSError) as error:
                log.warning("cannot confirm that job %s is gone: %s", job, error)
                await asyncio.sleep(_REST)
                continue
            outcome = found or Outcome(Reason.SUPERVISOR_LOST)
            if outcome.reason is Reason.SUPERVISOR_LOST and member.machine.id != attempt.node_id:
                return Outcome(Reason.NODE_LOST, detail="Ray was restarted")
            return outcome
        return Outcome(Reason.NODE_LOST)
