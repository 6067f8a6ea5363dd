"""Stopping jobs, one by one or all before a shutdown."""

import math

from fetchml_ray.control.configuration import Configuration
from fetchml_ray.control.context import Context
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.states import Reason
from fetchml_ray.scheduling.events import StopAsked
from fetchml_ray.scheduling.jobs import Phase
from fetchml_ray.system.units import counted


def cancel(context: Context, ids: list[str], user: str, force: bool) -> list[str]:
    """Returns the jobs that were still to end. The request is stored before it returns."""
    with context.deciding() as events:
        asked = mark_cancelled(
            context,
            list(dict.fromkeys(map(context.ledger.resolve, ids))),
            user=None if force else user,
        )
        events += asked
    return [event.job for event in asked]


def mark_cancelled(
    context: Context, ids: list[str], reason: Reason = Reason.CANCELLED, user: str | None = None
) -> list[StopAsked]:
    """For use inside a decision. With a user, all of the jobs must be that user's."""
    events = []
    for id in ids:
        with context.ledger.edit(id) as record:
            manifest = record.manifest
            if manifest.state.final or (record.verdict and record.verdict.state.final):
                continue
            if user not in (None, manifest.user):
                raise Refused(f"job {id} belongs to {manifest.user}; add --force to cancel it")
            record.cancel = record.cancel or reason
        events.append(StopAsked(id, reason))
    return events


async def close(context: Context, configuration: Configuration, force: bool) -> int:
    """Starts nothing more, and waits until nothing runs. Returns how many jobs stay queued."""
    running = list(context.scheduler.state.allocations)
    if running and not force:
        raise Refused(
            f"{counted(len(running), 'job')} still running ({', '.join(running[:5])}); wait, cancel, "
            "or add --force to stop them and queue them again for the next start"
        )
    configuration.closing = True
    configuration.apply()
    context.feed(*(StopAsked(id, Reason.PREEMPTED) for id in running))

    def idle() -> bool:
        jobs = context.scheduler.state.jobs.values()
        return all(job.phase in (Phase.WAITING, Phase.DEPENDING) for job in jobs)

    await context.until(idle, math.inf)
    return len(context.scheduler.state.jobs)
