"""The one way in which a job leaves an attempt, or the queue.

It collects, writes the manifest, publishes the state, and only then deletes the node's copy. Each
step may be run twice, and one that fails does not skip the others.
"""

import asyncio
import errno
from contextlib import suppress
from datetime import datetime

from fetchml_ray.control.cluster import NodeLost
from fetchml_ray.control.collection import Collected, pull_log, pull_outputs
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.endings import cause, failure_message
from fetchml_ray.control.mirroring import Mirrors
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.model import outputs
from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.manifest import Attempt, Manifest, Phases, Results, now
from fetchml_ray.model.states import Reason, State
from fetchml_ray.model.text import printable, redact
from fetchml_ray.node.reaper import discard
from fetchml_ray.scheduling.events import Finalized
from fetchml_ray.scheduling.instructions import Finalize
from fetchml_ray.store.fingerprints import take_hashes
from fetchml_ray.store.record import Record, Verdict
from fetchml_ray.store.runs import RunFolder, tail_of

_MAX_LISTED = 100


class Finalizer:
    def __init__(self, context: Context, nodes: Nodes, mirrors: Mirrors) -> None:
        self._context, self._nodes, self._mirrors = context, nodes, mirrors
        self._writers = asyncio.Semaphore(8)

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
        state, attempt = record.verdict.state, record.uncollected_attempt
        results, retry = (
            await self._collect(job, attempt) if attempt else (record.manifest.results, False)
        )
        if results and state.final:
            retry |= not await self._hash(job, results)
        tail = await asyncio.to_thread(self._tail, job, attempt) if attempt else ""
        finished = now()

        def conclude(record: Record) -> Manifest:
            _conclude(record, results, tail, finished)
            return record.manifest

        written = await self._write_manifest(conclude(context.ledger.get(job)))
        with context.deciding() as pending, context.ledger.edit(job) as record:
            conclude(record)
            record.recollect = state.final and retry
            record.owed = state.final and (retry or not written)
            pending.append(Finalized(job, state))
        if state.final:
            context.secrets.drop(job)
        if attempt and not record.recollect:
            await self._discard(job, attempt)

    async def retry_owed(self) -> None:
        """Repeats what failed for jobs that are final, as after a full disk has been cleared."""
        ledger = self._context.ledger
        for job in ledger.owed():
            record = ledger.get(job)
            attempt = record.manifest.attempts[-1] if record.recollect else None
            if attempt:
                record.manifest.results, record.recollect = await self._collect(job, attempt)
                record.recollect |= not await self._hash(job, record.manifest.results)
            written = await self._write_manifest(record.manifest)
            with ledger.edit(job) as stored:
                stored.manifest.results, stored.recollect = (
                    record.manifest.results,
                    record.recollect,
                )
                stored.owed = record.recollect or not written
            if attempt and not record.recollect:
                await self._discard(job, attempt)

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
        return await asyncio.to_thread(_results, run, collected), collected.retry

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
            with suppress(NodeLost, FetchError, OSError):
                await member.call(discard, member.facts.work.attempt(job, attempt.number))


def _conclude(record: Record, results: Results | None, tail: str, finished: datetime) -> None:
    manifest, verdict, attempt = record.manifest, record.verdict, record.uncollected_attempt
    assert verdict
    manifest.state, manifest.reason, manifest.message = (
        verdict.state,
        verdict.reason,
        verdict.message,
    )
    manifest.results = results or manifest.results
    if attempt and verdict.state is State.FAILED:
        manifest.message = failure_message(manifest, tail)
    elif verdict.reason is Reason.CANCELLED:
        manifest.message = "it was cancelled" + ("" if attempt else " while it was queued")
    if verdict.state.final:
        manifest.exit_code = attempt.exit_code if attempt else None
        manifest.finished_at, manifest.phases = finished, _phases(manifest, finished)
    record.verdict, record.collected = None, len(manifest.attempts)


def _phases(manifest: Manifest, finished: datetime) -> Phases:
    spans = [
        (a.started_at, a.finished_at) for a in manifest.attempts if a.started_at and a.finished_at
    ]
    run = sum((end - start).total_seconds() for start, end in spans)
    finalized = (finished - spans[-1][1]).total_seconds() if manifest.exit_code is not None else 0
    queued = (finished - manifest.submitted_at).total_seconds() - run - finalized
    prepared = sum(attempt.prepared_in for attempt in manifest.attempts)
    return Phases(
        queued=round(queued, 3),
        prepared=round(prepared, 3),
        run=round(run, 3),
        finalized=round(finalized, 3),
    )


def _results(run: RunFolder, collected: Collected) -> Results:
    kept = run.outputs()
    files = [output for output in kept.values() if output.kind == outputs.FILE]
    skipped = {}
    for path, output in kept.items():
        if output.kind == outputs.SPECIAL:
            skipped[path] = "not a regular file"
        elif output.kind == outputs.LINK and not outputs.link_stays_inside(path, output.target):
            skipped[path] = f"a link that leads outside, to {output.target}"
    return Results(
        files=len(files),
        bytes=sum(output.size for output in files),
        complete=not collected.problems,
        partial=_listed(collected.problems),
        skipped=_listed(skipped),
    )


def _listed(notes: dict[str, str]) -> dict[str, str]:
    listed = {printable(path): printable(notes[path]) for path in sorted(notes)[:_MAX_LISTED]}
    if len(notes) > _MAX_LISTED:
        listed["..."] = f"and {len(notes) - _MAX_LISTED} more"
    return listed
