"""The one way in which a job leaves an attempt, or the queue.

It collects, closes trackers, writes the manifest, publishes the state, and only then deletes the
node's copy. Each step may be run twice, and one that fails does not skip the others.
"""

import asyncio
import errno
import math
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from fetchml_ray.control.cluster import NODE_FAULTS, NodeLost
from fetchml_ray.control.collection import Collected, pull_log, pull_outputs
from fetchml_ray.control.conclusion import Ending, summed_up
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.endings import cause
from fetchml_ray.control.mirroring import Mirrors
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.control.observing import Observer
from fetchml_ray.control.trackers import PENDING, Trackers, is_pending
from fetchml_ray.model.errors import FetchError, NotFound
from fetchml_ray.model.manifest import Attempt, Manifest, Results, now
from fetchml_ray.model.states import State
from fetchml_ray.runner.reaper import discard
from fetchml_ray.scheduling.events import Finalized
from fetchml_ray.scheduling.instructions import Finalize
from fetchml_ray.store.fingerprints import take_hashes
from fetchml_ray.store.record import Verdict
from fetchml_ray.store.runs import tail_of
from fetchml_ray.system.text import redact

_TRACKER_PATIENCE = 3
_LONGEST_PAUSE = 300


class Finalizer:
    def __init__(
        self,
        context: Context,
        nodes: Nodes,
        mirrors: Mirrors,
        observer: Observer,
        trackers: Trackers,
    ) -> None:
        self._context, self._nodes, self._mirrors = context, nodes, mirrors
        self._observer, self._trackers = observer, trackers
        self._writers = asyncio.Semaphore(8)
        self._repeaters = asyncio.Semaphore(4)
        self._not_before: dict[str, float] = {}
        self._tries: Counter[str] = Counter()
        self.on_final: Callable[[Manifest], None] = lambda _: None

    def journal(self, order: Finalize) -> None:
        with self._context.ledger.edit(order.job) as record:
            record.verdict = Verdict(state=order.state, reason=order.reason, message=order.message)
            if attempt := record.uncollected_attempt:
                attempt.message = cause(record.manifest, attempt)

    async def finalize(self, job: str) -> None:
        context = self._context
        await self._mirrors.quiet(job)
        record = context.ledger.get(job)
        assert record.verdict
        state, attempt, retry = record.verdict.state, record.uncollected_attempt, False
        ending = Ending(record.manifest.results)
        if attempt:
            await self._observe(record.manifest, attempt, ending)
            ending.results, retry = await self._collect(job, attempt)
            ending.tail = await asyncio.to_thread(self._tail, job, attempt)
        if ending.results and state.final:
            retry |= not await self._hash(job, ending.results)
        ending.finished = now()
        closing = await self._tear_down(job, ending) if state.final else None
        written = await self._write_manifest(ending.applied_to(context.ledger.get(job)))
        with context.deciding() as pending, context.ledger.edit(job) as record:
            manifest = ending.applied_to(record)
            record.recollect = state.final and retry
            record.owed = state.final and (retry or not written or is_pending(manifest))
            pending.append(Finalized(job, state))
        self._observer.current.pop(job, None)
        if state.final:
            context.meters.add("tasks_processed", state=state.value)
            context.meters.add("tasks_failed", state is State.FAILED)
            self.on_final(manifest)
            if not is_pending(manifest):
                context.secrets.drop(job)
        if closing:
            self._repeat_soon(job, closing)
        if attempt and not record.recollect:
            await self._discard(job, attempt)

    async def retry_owed(self) -> None:
        """Repeats what failed for jobs that are final, as after a full disk or a tracker's outage."""
        for job in self._context.ledger.owed():
            if time.monotonic() >= self._not_before.get(job, 0):
                self._repeat_soon(job)

    async def _tear_down(self, job: str, ending: Ending) -> asyncio.Task[Manifest] | None:
        """Returns the teardown if it is taking too long to wait for."""
        manifest = ending.applied_to(self._context.ledger.get(job))
        if not manifest.tracking:
            return None
        closing = self._context.spawn(self._trackers.tear_down(manifest))
        if (await asyncio.wait([closing], timeout=_TRACKER_PATIENCE))[0]:
            ending.tracking, ending.metrics = closing.result().tracking, closing.result().metrics
            return None
        ending.tracking = {
            name: {**entry, "teardown": PENDING} for name, entry in manifest.tracking.items()
        }
        return closing

    def _repeat_soon(self, job: str, closing: asyncio.Task[Manifest] | None = None) -> None:
        async def repeat() -> None:
            with suppress(NotFound):  # It was removed meanwhile.
                async with self._repeaters:
                    if await self._repeat(job, closing):
                        self._tries[job] += 1
                        self._not_before[job] = time.monotonic() + min(
                            _LONGEST_PAUSE, 2 ** min(20, self._tries[job])
                        )
                        return
            del self._not_before[job], self._tries[job]

        self._not_before[job] = math.inf
        self._context.spawn(repeat())

    async def _repeat(self, job: str, closing: asyncio.Task[Manifest] | None) -> bool:
        """Returns whether anything is still owed."""
        ledger = self._context.ledger
        record = ledger.get(job)
        manifest, recollect = record.manifest, False
        attempt = manifest.attempts[-1] if record.recollect and manifest.attempts else None
        if attempt:
            manifest.results, recollect = await self._collect(job, attempt)
            recollect |= not await self._hash(job, manifest.results)
        if is_pending(manifest):
            closed = await (closing or self._trackers.tear_down(manifest))
            manifest.tracking, manifest.metrics = closed.tracking, closed.metrics
        if not ledger.state(job):
            return False
        written = await self._write_manifest(manifest)
        with ledger.edit(job) as stored:
            stored.manifest, stored.recollect = manifest, recollect
            stored.owed = recollect or not written or is_pending(manifest)
        if not is_pending(manifest):
            self._context.secrets.drop(job)
        if attempt and not recollect:
            await self._discard(job, attempt)
        return stored.owed

    async def _observe(self, manifest: Manifest, attempt: Attempt, ending: Ending) -> None:
        seen = self._observer.of(manifest)
        if member := await self._nodes.reach(attempt):
            with suppress(*NODE_FAULTS):
                await self._observer.look(seen, member, search=True, ended=True)
        ending.metrics, ending.peaks = seen.metrics.state.latest, seen.usage.get("peak", {})
        ending.notices = seen.notices(final=True)

    async def _collect(self, job: str, attempt: Attempt) -> tuple[Results, bool]:
        run, collected = self._context.run_folder(job), Collected()
        member = await self._nodes.reach(attempt)
        for step in ("log", "results/"):
            try:
                if member is None:
                    raise NodeLost
                folder = member.facts.work.attempt(job, attempt.number)
                if step == "log":
                    await pull_log(member, folder, run.attempt_log(attempt.number))
                else:
                    found = await pull_outputs(member, folder, run, ended=True)
                    collected.problems |= found.problems
                    collected.retry |= found.retry
            except NodeLost:
                collected.problems[step] = "the node was lost, so this is as last synced"
            except (FetchError, OSError) as error:
                log.warning("job %s: could not collect %s: %s", job, step, error)
                collected.problems[step] = f"it could not be collected ({error})"
                collected.retry = True
        return await asyncio.to_thread(summed_up, run, collected), collected.retry

    async def _hash(self, job: str, results: Results) -> bool:
        try:
            await asyncio.to_thread(take_hashes, self._context.run_folder(job), results)
        except OSError as error:
            log.warning("job %s: could not hash its results: %s", job, error)
            return error.errno not in (errno.ENOSPC, errno.EDQUOT)
        return True

    def _tail(self, job: str, attempt: Attempt) -> str:
        tail = tail_of(self._context.run_folder(job).attempt_log(attempt.number))
        return redact(tail, self._context.secrets.get(job))

    async def _write_manifest(self, manifest: Manifest) -> bool:
        run = self._context.run_folder(manifest.id)
        try:
            async with self._writers:
                await asyncio.to_thread(run.write_manifest, manifest)
        except OSError as error:
            log.warning("job %s: could not write its manifest: %s", manifest.id, error)
            return False
        return True

    async def _discard(self, job: str, attempt: Attempt) -> None:
        if member := self._nodes.members.get(attempt.node):
            with suppress(*NODE_FAULTS):
                await member.call(discard, member.facts.work.attempt(job, attempt.number))
