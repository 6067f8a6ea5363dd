"""Starting a sweep, and changing one."""

import asyncio
import json

from fetchml_ray.control import admission
from fetchml_ray.control.disk import check_room
from fetchml_ray.control.driver import Driver
from fetchml_ray.control.unused_params import unused_params
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.secrets import secrets_of
from fetchml_ray.model.spec.sweep import MAX_TRIALS
from fetchml_ray.model.states import SWEEP_PREFIX, Reason, State
from fetchml_ray.protocol.submission import Submission
from fetchml_ray.store.record import Verdict
from fetchml_ray.store.sweeps import SweepRecord
from fetchml_ray.sweeps.samplers import propose


async def start(driver: Driver, submission: Submission) -> str:
    context, ledger = driver.context, driver.context.ledger
    if len(submission.entries) != 1 or not (spec := (entry := submission.entries[0]).spec.sweep):
        raise Refused("a sweep is one job with a `sweep` section")
    key = json.dumps([submission.user, spec.key or submission.key])
    if not ledger.sweeps.with_key(key):
        check_room(context.home, context.settings)
        (example,) = propose(spec.model_copy(update={"sampler": "random"}), [1], [])
        entry.spec.changed(params=example)
        async with context.admitting.together():
            (template,) = await admission.admit(context, driver.crew.nodes, submission)
            own = template.manifest
            own.id, own.state = SWEEP_PREFIX + own.id[1:], State.RUNNING
            own.notices += await asyncio.to_thread(
                unused_params, context.content, entry.tree, entry.spec
            )
            if not ledger.sweeps.with_key(key):
                context.secrets.put(own.id, secrets_of(entry.spec.all_secrets, submission.secrets))
                with context.deciding():
                    ledger.sweeps.add(SweepRecord(template=template, options=spec.settled()), key)
                driver.crew.sweeping.attend(own.id)
    admission.forget_uploads(context, submission)
    id = ledger.sweeps.with_key(key) or ""
    earlier, asked = ledger.sweeps.get(id).options, spec.settled()
    if changed := [
        name
        for name in ("space", "metric", "mode", "sampler", "seed")
        if earlier[name] != asked[name]
    ]:
        raise Refused(
            f"the key {spec.key!r} belongs to sweep {id}, which has another {changed[0]}; choose a new key"
        )
    return id


def cancel(driver: Driver, id: str, user: str, force: bool) -> bool:
    """Returns whether it was still to end."""
    own = driver.context.ledger.sweeps.get(id).manifest
    if own.user != user and not force:
        raise Refused(f"sweep {id} belongs to {own.user}; add --force to cancel it")
    if not own.state.final:
        driver.crew.sweeping.halt(id, Verdict(state=State.CANCELLED, message="it was cancelled"))
    return not own.state.final


def reopen(driver: Driver, id: str, trials: int | None, secrets: dict[str, str]) -> None:
    """Raises its number of trials to this, or with none runs its failed and cancelled trials again."""
    context = driver.context
    with context.deciding(), context.ledger.edit_sweep(id) as sweep:
        own = sweep.manifest
        if sweep.halt and not own.state.final:
            raise Refused(f"sweep {id} is stopping; wait for that first")
        if trials is None:
            found = context.ledger.sweeps.trials(id).values()
            sweep.again = [
                t.trial for t in found if t.state is State.FAILED or t.reason == Reason.CANCELLED
            ]
            if not sweep.again and not sweep.halt:
                raise Refused(f"sweep {id} has no failed trial to run again")
        else:
            sweep.options["trials"] = max(trials, sweep.options["trials"])
            if trials > MAX_TRIALS:
                raise Refused(f"a sweep has at most {MAX_TRIALS} trials; start another")
            if (most := sweep.spec().total) < trials:
                raise Refused(f"the grid of sweep {id} has only {most} points")
        context.secrets.put(id, secrets_of(own.job_spec().all_secrets, secrets))
        own.state, own.message, own.finished_at, sweep.halt = State.RUNNING, None, None, None
    driver.crew.sweeping.attend(id)
