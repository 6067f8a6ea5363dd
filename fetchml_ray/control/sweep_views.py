"""What the driver tells about a sweep."""

from typing import Any

from fetchml_ray.control.driver import Driver
from fetchml_ray.control.views import live_manifest
from fetchml_ray.model.states import State
from fetchml_ray.store.sweeps import SweepRecord, Trial, ranked

_MAX_EXPLAINED = 20


def view(driver: Driver, id: str) -> dict[str, Any]:
    ledger, books = driver.context.ledger, driver.context.scheduler.state
    sweep, trials = ledger.sweeps.get(id), ledger.sweeps.trials(id)
    spec = sweep.spec()
    waiting = [t for t in trials.values() if t.state is State.QUEUED][:_MAX_EXPLAINED]
    for trial in [*waiting, *(t for t in trials.values() if t.id in books.allocations)]:
        trials[trial.trial] = Trial.of(live_manifest(driver, ledger.get(trial.id)))
    order = ranked(spec, list(trials.values()))
    return {
        **summary(sweep),
        **sweep.manifest.model_dump(mode="json", include={"notices", "tracking", "code"}),
        "format_version": 1,
        "options": sweep.options,
        "secrets": sweep.manifest.job_spec().all_secrets,
        "ended": sum(trial.state.final for trial in order),
        "best": order[0].id if order and order[0].value(spec) is not None else None,
        "trials": [trial._asdict() for trial in order],
    }


def summary(sweep: SweepRecord) -> dict[str, Any]:
    keys = {"id", "name", "user", "state", "message", "submitted_at", "finished_at"}
    return {
        **sweep.manifest.model_dump(mode="json", include=keys),
        "total": sweep.options["trials"],
    }
