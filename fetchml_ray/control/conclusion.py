"""What the finalizer has found out about an ending, and how that goes into the manifest."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from fetchml_ray.control.collection import Collected
from fetchml_ray.control.endings import failure_message
from fetchml_ray.model import outputs
from fetchml_ray.model.manifest import Manifest, Phases, Results, now
from fetchml_ray.model.states import State
from fetchml_ray.store.record import Record
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system import scan
from fetchml_ray.system.text import printable

_MAX_LISTED = 100


@dataclass
class Ending:
    results: Results | None
    tail: str = ""
    finished: datetime = field(default_factory=now)
    metrics: dict[str, float | None] | None = None
    peaks: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    tracking: dict[str, Any] | None = None

    def applied_to(self, record: Record) -> Manifest:
        manifest, verdict, attempt = record.manifest, record.verdict, record.uncollected_attempt
        assert verdict
        manifest.state = verdict.state
        manifest.reason = verdict.reason
        manifest.message = verdict.message
        manifest.results, manifest.metrics = self.results, self.metrics or manifest.metrics
        manifest.tracking = self.tracking or manifest.tracking
        manifest.usage |= {
            name: max(peak, manifest.usage.get(name, 0)) for name, peak in self.peaks.items()
        }
        if attempt and verdict.state is State.FAILED:
            manifest.message = failure_message(manifest, self.tail)
        elif verdict.state is State.CANCELLED:
            manifest.message = (
                attempt.message if attempt else None
            ) or "it was cancelled while it was queued"
        if verdict.state.final:
            manifest.exit_code = attempt.exit_code if attempt else None
            manifest.finished_at, manifest.phases = self.finished, _phases(manifest, self.finished)
            for notice in self.notices:
                manifest.notice(notice)
        record.verdict, record.collected = None, len(manifest.attempts)
        return manifest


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


def summed_up(run: RunFolder, collected: Collected) -> Results:
    kept = run.outputs()
    files = [output for output in kept.values() if output.kind == scan.FILE]
    skipped = {}
    for path, output in kept.items():
        if output.kind == scan.SPECIAL:
            skipped[path] = "not a regular file"
        elif output.kind == scan.LINK and not outputs.link_stays_inside(path, output.target):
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
