"""Compares how a job went on after a cut with what its framework can load."""

from typing import NamedTuple

from tests.frameworks.programs import STEPS


class Verdict(NamedTuple):
    """What a script does when it is given one save."""

    resumed: int | None
    """The step that it goes on from, or None if it fails."""
    is_right: bool
    """It ends with the weights of an undisturbed run."""


class Fault(NamedTuple):
    kind: str
    detail: str


def retries_for(cut):
    """The job gets a retry only for a cut that is its own failure."""
    return 1 if cut.way in ("kill", "exception") else 0


def judge(framework, cut, before, job, attempts):
    """Returns the fault or None, from the manifests before and after, and what each attempt did.

    Attempts that fail on a save are allowed, since the job has no retry to spend on them.
    """
    first, last = attempts[0], attempts[-1]
    assert first.cut_at, f"the first attempt ended before {cut}: {job.message}"
    if job.state != "succeeded":
        last_line = (job.message or "").strip().rpartition("\n")[2]
        return Fault("failed", f"it was {job.state} after {len(attempts)} attempts: {last_line}")
    resumed = STEPS if last.resumed is None else last.resumed
    if last.weights != {framework.weights}:
        return Fault("wrong weights", f"it went on from step {resumed} to other weights")
    if last is first:  # The framework ignored the error.
        return None
    newer = [
        (verdict.resumed, save.path)
        for save in first.reached
        if first.written_by.get(save.fingerprint, STEPS) > resumed
        and (verdict := framework.verdict(save)).is_right
        and verdict.resumed > resumed
    ]
    if newer:
        step, path = max(newer)
        return Fault("lost progress", f"it went on from step {resumed}, and {path} had step {step}")
    if resumed == 0 and first.step > 1 and set(job.notices) <= set(before.notices):
        return Fault("not told", "it had saved, and started from nothing with no notice")
    return None
