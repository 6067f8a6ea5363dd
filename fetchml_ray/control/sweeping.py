"""Running sweeps: adding trials as others end, stopping poor ones, and concluding."""

import asyncio
from dataclasses import dataclass, field

from fetchml_ray.control import commands
from fetchml_ray.control.context import Context
from fetchml_ray.control.observing import Observation, Observer
from fetchml_ray.control.tickets import shape_of, submitted
from fetchml_ray.control.trackers import Trackers
from fetchml_ray.control.variants import variant_fields
from fetchml_ray.model.manifest import Manifest, now
from fetchml_ray.model.spec.sweep import SweepSpec
from fetchml_ray.model.states import Reason, State
from fetchml_ray.scheduling.events import Finalized
from fetchml_ray.store.metrics import MetricLog
from fetchml_ray.store.record import Record, Verdict
from fetchml_ray.store.sweeps import SweepRecord, Trial
from fetchml_ray.sweeps.samplers import Params, propose, spelling_of
from fetchml_ray.sweeps.stopping import Stopper
from fetchml_ray.system.units import counted

_WINDOW = 1000
"""Trials in the queue at once, where their parameters do not depend on others' results."""


@dataclass
class _Live:
    spec: SweepSpec
    trials: dict[int, Trial]
    stopper: Stopper | None = None
    read: dict[str, int] = field(default_factory=dict)
    """By job, how much of its metrics the stopper has seen."""
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def open(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if not trial.state.final]

    def judge(self, job: str, metrics: MetricLog) -> bool:
        poor = False
        for reading, offset in metrics.read(self.read.get(job, 0)):
            self.read[job] = offset
            if self.stopper and reading.name == self.spec.metric:
                poor |= self.stopper.is_poor(job, reading.value)
        return poor


class Sweeping:
    def __init__(self, context: Context, observer: Observer, trackers: Trackers) -> None:
        self._context, self._observer, self._trackers = context, observer, trackers
        self._live: dict[str, _Live] = {}
        self._judged: dict[str, _Live] = {}
        """By job, the sweep that may stop it early."""
        observer.is_eager, observer.on_news = self._judged.__contains__, self._on_news

    def attend(self, id: str) -> None:
        """For a sweep that is new, was found in the ledger, or has changed there."""
        sweeps = self._context.ledger.sweeps
        if id not in self._live:
            self._live[id] = _Live(sweeps.get(id).spec(), sweeps.trials(id))
            self._context.spawn(self._run(id, self._live[id]))
        self._live[id].wake.set()

    def on_final(self, manifest: Manifest) -> None:
        self._judged.pop(manifest.id, None)
        if (live := self._live.get(manifest.sweep or "")) and manifest.trial:
            live.trials[manifest.trial] = Trial.of(manifest)
            live.wake.set()

    def halt(self, id: str, verdict: Verdict) -> None:
        """Its open trials are cancelled in the same transaction."""
        with self._context.deciding() as events, self._context.ledger.edit_sweep(id) as sweep:
            sweep.halt = sweep.halt or verdict
            events += commands.mark_cancelled(
                self._context, [trial.id for trial in self._live[id].open]
            )
        self._live[id].wake.set()

    async def _run(self, id: str, live: _Live) -> None:
        if live.spec.early_stopping:
            await self._recall(live)
        while True:
            live.wake.clear()
            sweep = self._context.ledger.sweeps.get(id)
            live.spec.trials = sweep.options["trials"]
            if not sweep.halt and (why := self._hopeless(live)):
                self.halt(id, Verdict(state=State.FAILED, message=why))
            elif numbers := self._due(sweep, live):
                await self._add(id, live, numbers)
            elif live.open:
                await live.wake.wait()
            else:
                break
        self._conclude(id, live)
        await self._trackers.close_sweep(id)

    async def _recall(self, live: _Live) -> None:
        def replay() -> None:
            for trial in trials:
                live.judge(trial.id, MetricLog(self._context.run_folder(trial.id)))

        assert live.spec.early_stopping
        live.stopper = Stopper(live.spec.early_stopping, live.spec.sign)
        trials = list(live.trials.values())
        await asyncio.to_thread(replay)
        self._judged.update(dict.fromkeys((trial.id for trial in live.open), live))

    def _on_news(self, seen: Observation) -> None:
        live, context = self._judged.get(seen.job), self._context
        if (
            live
            and live.judge(seen.job, seen.metrics)
            and seen.job in context.scheduler.state.allocations
        ):
            with context.deciding() as events:
                events += commands.mark_cancelled(context, [seen.job], Reason.EARLY_STOPPED)

    def _due(self, sweep: SweepRecord, live: _Live) -> list[int]:
        spec = live.spec
        at_once = spec.max_parallel or (self._fitting(sweep) if spec.sampler == "tpe" else _WINDOW)
        room = 0 if sweep.halt else max(0, min(at_once, _WINDOW) - len(live.open))
        return [*sweep.again, *range(sweep.created + 1, (spec.trials or 0) + 1)[:room]][:room]

    def _fitting(self, sweep: SweepRecord) -> int:
        """A model-based trial is proposed only when it could start, so that it learns from the most."""
        demand, count = shape_of(sweep.template).demand, 0
        for node in self._context.scheduler.state.nodes.values():
            room = node.empty
            while count < _WINDOW and (slots := node.slots(demand, room)):
                room, count = room.minus(slots[0]), count + 1
        return max(1, count)

    async def _add(self, id: str, live: _Live, numbers: list[int]) -> None:
        context, spec = self._context, live.spec
        chosen = {
            n: {name: live.trials[n].params[name] for name in spec.space}
            for n in numbers
            if n in live.trials
        }
        if new := [number for number in numbers if number not in chosen]:
            past = [
                (trial.params, trial.value(spec))
                for trial in live.trials.values()
                if trial.state.final
            ]
            chosen |= zip(new, await asyncio.to_thread(propose, spec, new, past), strict=True)
        with context.deciding() as events, context.ledger.edit_sweep(id) as sweep:
            if sweep.halt:
                return
            records = [self._trial(sweep, spec, number, chosen[number]) for number in numbers]
            context.secrets.share(id, [record.manifest.id for record in records])
            for record in records:
                events.append(submitted(context.ledger, context.ledger.add(record.row()), record))
            sweep.created = max(sweep.created, *numbers)
            sweep.again = [number for number in sweep.again if number not in chosen]
        for number, record in zip(numbers, records, strict=True):
            live.trials[number] = Trial.of(record.manifest)
            self._judged.update({record.manifest.id: live} if live.stopper else {})

    def _trial(self, sweep: SweepRecord, spec: SweepSpec, number: int, params: Params) -> Record:
        context, job = self._context, sweep.manifest.job_spec()
        values = {
            "params": job.params | params,
            "spelling": job.spelling | spelling_of(spec, params),
        }
        fields = variant_fields(context.home.runs, sweep.template, job.model_copy(update=values))
        fields |= {"state": State.QUEUED, "tracking": {}, "notices": []}
        fields |= {"sweep": sweep.manifest.id, "trial": number}
        return Record(
            manifest=sweep.manifest.model_copy(update=fields),
            features=sweep.template.features,
            reuse=spec.reuse_supervisors,
        )

    def _hopeless(self, live: _Live) -> str | None:
        metric, count = live.spec.metric, min(live.spec.give_up_after, live.spec.trials or 0)
        first = [trial for number in range(1, count + 1) if (trial := live.trials.get(number))]
        if (
            not count
            or len(first) < count
            or any(t.state not in (State.FAILED, State.SUCCEEDED) for t in first)
        ):
            return None
        observed = (self._observer.current.get(trial.id) for trial in live.open)
        reporting = [seen.metrics.state.latest for seen in observed if seen]
        reporting += [
            t.metrics for t in live.trials.values() if t.state.final and t.state is not State.FAILED
        ]
        some = f"its first {counted(count, 'trial')}"
        if all(trial.state is State.FAILED for trial in first):
            if not any(reporting) and not any(
                t.state is State.SUCCEEDED for t in live.trials.values()
            ):
                return f"{some} failed. Trial 1, job {first[0].id}: {first[0].message}"
        elif metric and not any(metric in names for names in reporting):
            seen = ", ".join(sorted({name for names in reporting for name in names})[:10]) or "none"
            return f"{some} never reported {metric!r} (seen: {seen}); check that name and metrics.patterns"
        return None

    def _conclude(self, id: str, live: _Live) -> None:
        trials, verdict = live.trials.values(), Verdict(state=State.SUCCEEDED)
        if bad := sum(t.state is State.FAILED or t.reason == Reason.CANCELLED for t in trials):
            count = f"{bad} of {len(trials)} trials failed or were cancelled"
            verdict = Verdict(
                state=State.FAILED, message=f"{count}; `fetchml rerun {id}` repeats them"
            )
        with self._context.deciding() as events, self._context.ledger.edit_sweep(id) as sweep:
            own, verdict = sweep.manifest, sweep.halt or verdict
            own.state, own.message, own.finished_at = verdict.state, verdict.message, now()
            sweep.template.owed = True
            events.append(Finalized(id, verdict.state))
        del self._live[id]
