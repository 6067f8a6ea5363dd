"""Picking up from the ledger: after a crash, a restart of Ray, an upgrade or a failed commit."""

from fetchml_ray.control.context import Context
from fetchml_ray.control.crew import Crew
from fetchml_ray.control.tickets import job_of, submitted
from fetchml_ray.scheduling.capacity import Slot
from fetchml_ray.scheduling.events import Adopted, Event, Submitted
from fetchml_ray.scheduling.jobs import Phase


async def recover(context: Context, crew: Crew) -> None:
    events: list[Event] = []
    running: dict[str, bool] = {}
    finalizing, unlaunched, unfinished, supervisors = [], [], set(), set()
    for arrival, record in context.ledger.unfinished():
        id, attempt = record.manifest.id, record.open_attempt
        unfinished.add(id)
        crew.nodes.want(record.features)
        if record.verdict:
            job = job_of(arrival, record)
            job.phase = Phase.FINALIZING
            events.append(Submitted(job))
            finalizing.append(id)
        elif attempt and record.slot:
            supervisors.add(attempt.supervisor)
            running[id] = record.stop is not None
            job = job_of(arrival, record)
            events.append(Adopted(job, attempt.node, Slot(*record.slot), running[id]))
        else:
            # `start` is called only after the launch is committed, so this one never ran.
            unlaunched += [id] if attempt else []
            events.append(submitted(context.ledger, arrival, record))
    sweeps = context.ledger.sweeps.ids(running=True)
    await context.cluster.keep_supervisors(supervisors)
    for id in sweeps:
        crew.nodes.want(context.ledger.sweeps.get(id).template.features)
    for id in unlaunched:
        with context.ledger.edit(id) as record:
            record.manifest.attempts.pop()
    context.secrets.keep_only(
        {*unfinished, *context.ledger.owed(), *sweeps, *context.ledger.sweeps.ids(owed=True)}
    )

    # Every slot in use is in the books before any node is offered to the queue.
    context.feed(*events)
    for id, stopping in running.items():
        crew.attempts.adopt(id, stopping)
    for id in sweeps:
        crew.sweeping.attend(id)
    await crew.nodes.join_all()
    for id in finalizing:
        context.spawn(crew.finalizer.finalize(id))
