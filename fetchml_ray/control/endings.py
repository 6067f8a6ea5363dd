"""How an attempt ended, in words."""

import signal

from fetchml_ray.model.manifest import Attempt, Manifest
from fetchml_ray.model.states import LOSSES, Reason
from fetchml_ray.system.units import format_duration, format_size

_QUOTING = (Reason.EXIT_CODE, Reason.OUT_OF_MEMORY, Reason.TIMEOUT, Reason.STALLED)
_MAX_LINE = 300


def cause(manifest: Manifest, attempt: Attempt) -> str | None:
    """`attempt.message` holds the node's detail until this replaces it."""
    detail, memory = attempt.message, manifest.resources.memory
    match attempt.reason:
        case None:
            return None
        case Reason.EXIT_CODE:
            return f"it exited with code {attempt.exit_code}{_signal(attempt.exit_code or 0)}"
        case Reason.OUT_OF_MEMORY:
            limit = f"its limit is {format_size(memory)}" if memory else "the node had none left"
            return f"it ran out of memory ({detail or limit}); ask for more, or use less"
        case Reason.TIMEOUT:
            return f"it passed its timeout of {format_duration(manifest.spec['timeout'])}"
        case Reason.STALLED:
            return f"it wrote no output, metric or file for {format_duration(manifest.spec['stall_timeout'])}"
        case Reason.EARLY_STOPPED:
            return "it was stopped early, since other trials were doing better"
        case Reason.START_FAILED:
            return f"it could not start: {detail}"
        case Reason.PREEMPTED:
            return "it was stopped to make room, and queued again"
        case Reason.SUPERVISOR_LOST:
            return detail or "its supervisor died"
        case Reason.NODE_LOST:
            return detail or f"its node {attempt.node} was lost"
    return "it was cancelled"


def failure_message(manifest: Manifest, tail: str) -> str:
    attempt = manifest.attempts[-1]
    message = attempt.message or str(attempt.reason)
    if attempt.reason in LOSSES:
        losses = sum(each.reason in LOSSES for each in manifest.attempts)
        return f"{message}, and it has now been lost {losses} times (max_losses)"
    if attempt.reason not in _QUOTING or not tail.strip():
        return message
    lines = [
        line if len(line) <= _MAX_LINE else "..." + line[-_MAX_LINE:] for line in tail.split("\n")
    ]
    return f"{message}. The end of its log:\n" + "\n".join(f"  {line}" for line in lines)


def _signal(code: int) -> str:
    names = {128 + number: number.name for number in signal.Signals if number < 32}
    return f" (usually {names[code]})" if code in names else ""
