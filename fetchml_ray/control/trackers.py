"""Opening and closing a job's tracker runs. A tracker that is down or slow holds nothing up for long."""

import asyncio
import time
from contextlib import suppress
from weakref import WeakValueDictionary

from fetchml_ray.control.context import Context
from fetchml_ray.model.errors import FetchError, NotFound
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.store.metrics import MetricLog
from fetchml_ray.store.sweeps import SweepRecord
from fetchml_ray.tracking.mlflow import Mlflow
from fetchml_ray.tracking.mlflow_api import Servers
from fetchml_ray.tracking.tensorboard import TensorBoard
from fetchml_ray.tracking.tracker import Entry, Tracker
from fetchml_ray.tracking.wandb import Wandb

PENDING, DONE = "pending", "done"
_AVOID_FOR = 20
"""Seconds after a failure in which jobs start without trying that tracker."""


def trackers_of(manifest: Manifest) -> list[str]:
    return [
        name
        for name, asked in manifest.spec.get("tracking", {}).items()
        if asked not in (None, False)
    ]


def is_pending(manifest: Manifest) -> bool:
    return any(entry.get("teardown") == PENDING for entry in manifest.tracking.values())


def _as_parent(sweep: SweepRecord) -> Manifest:
    """With only the parameters that all of its trials share."""
    own = sweep.manifest
    shared = {
        name: value for name, value in own.params.items() if name not in sweep.options["space"]
    }
    return own.model_copy(update={"spec": {**own.spec, "params": shared}})


class Trackers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.servers = Servers(context.home)
        self.mlflow = Mlflow(self.servers, lambda: context.settings)
        self._all: dict[str, Tracker] = {
            "mlflow": self.mlflow,
            "tensorboard": TensorBoard(),
            "wandb": Wandb(),
        }
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._failed: dict[str, tuple[float, str]] = {}

    async def set_up(self, job: str) -> None:
        """What cannot be set up now is made up for at teardown."""
        ledger = self._context.ledger
        async with self._locks.setdefault(job, asyncio.Lock()):
            if job not in self._context.scheduler.state.jobs or (record := ledger.get(job)).verdict:
                return
            manifest = record.manifest
            for name in trackers_of(manifest):
                entry = manifest.tracking.get(name, {})
                # Stored first, so that a run made just before a crash is looked for later.
                self._store(job, name, {**entry, "teardown": None})
                which = str(manifest.spec["tracking"][name])
                at, problem = self._failed.get(which, (-_AVOID_FOR, ""))
                try:
                    if time.monotonic() - at < _AVOID_FOR and not entry.get("run_id"):
                        entry["problem"] = problem
                    else:
                        await self._open(name, entry, manifest)
                except (FetchError, OSError) as error:
                    self._failed[which] = (time.monotonic(), str(error))
                    entry["problem"] = str(error)
                self._store(job, name, entry)

    async def exchange(self, job: str, entries: dict[str, Entry], metrics: MetricLog) -> None:
        for name, entry in entries.items():
            with suppress(FetchError, OSError):
                await self._all[name].exchange(entry, metrics, self._context.secrets.get(job))

    async def tear_down(self, final: Manifest) -> Manifest:
        """Returns a copy whose `tracking` and `metrics` say how far it got."""
        context = self._context
        async with self._locks.setdefault(final.id, asyncio.Lock()):
            job, secrets = final.model_copy(deep=True), context.secrets.get(final.id)
            if not context.ledger.state(job.id):
                return job
            job.tracking = context.ledger.get(job.id).manifest.tracking
            metrics = await asyncio.to_thread(MetricLog, context.run_folder(job.id))
            for name, entry in job.tracking.items():
                if entry.get("teardown") == DONE:
                    continue
                try:
                    await self._open(name, entry, job)
                    await self._all[name].exchange(entry, metrics, secrets)
                    job.metrics = metrics.state.latest
                    entry.pop("problem", None)
                    entry["teardown"] = DONE
                    await self._all[name].tear_down(entry, job, secrets)
                except (FetchError, OSError) as error:
                    entry.update(teardown=PENDING, problem=str(error))
            return job

    async def close_sweeps(self) -> None:
        for id in self._context.ledger.sweeps.ids(owed=True):
            await self.close_sweep(id)

    async def close_sweep(self, id: str) -> None:
        """Closes its parent run, if it has one, and then forgets its secrets."""
        ledger, secrets = self._context.ledger, self._context.secrets
        async with self._locks.setdefault(id, asyncio.Lock()):
            with suppress(FetchError):
                own = ledger.sweeps.get(id).manifest
                if own.state.final and (entry := own.tracking.get("mlflow")):
                    await self.mlflow.set_up(
                        entry, _as_parent(ledger.sweeps.get(id)), secrets.get(id)
                    )
                    entry["teardown"] = DONE
                    await self.mlflow.tear_down(entry, own, secrets.get(id))
                with ledger.edit_sweep(id) as sweep:
                    # It may have been extended meanwhile.
                    if sweep.manifest.state.final and sweep.manifest.finished_at == own.finished_at:
                        sweep.manifest.tracking, sweep.template.owed = own.tracking, False
                        secrets.drop(id)

    async def _open(self, name: str, entry: Entry, job: Manifest) -> None:
        secrets = self._context.secrets.get(job.id)
        if name == "mlflow" and job.sweep and not entry.get("parent_run_id"):
            async with self._locks.setdefault(job.sweep, asyncio.Lock()):
                entry["parent_run_id"] = await self._parent(job.sweep, secrets)
        await self._all[name].set_up(entry, job, secrets)

    async def _parent(self, id: str, secrets: dict[str, str]) -> str:
        ledger = self._context.ledger
        with ledger.edit_sweep(id) as sweep:
            entry = dict(sweep.manifest.tracking.get("mlflow", {}))
            sweep.manifest.tracking["mlflow"] = {**entry, "teardown": None}
        await self.mlflow.set_up(entry, _as_parent(sweep), secrets)
        with ledger.edit_sweep(id) as sweep:
            sweep.manifest.tracking["mlflow"] = {**entry, "teardown": None}
            sweep.template.owed = True
        return str(entry["run_id"])

    def _store(self, job: str, name: str, entry: Entry) -> None:
        with suppress(NotFound), self._context.ledger.edit(job) as record:
            record.manifest.tracking.setdefault(name, {}).update(entry)
