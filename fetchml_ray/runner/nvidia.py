"""Reading NVIDIA GPUs' usage and faults through NVML. A call that fails costs only its own figure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pynvml

_FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "it has fallen off the bus",
    pynvml.NVML_ERROR_NOT_FOUND: "NVIDIA's driver no longer lists it",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it must be reset",
}


class Reading(NamedTuple):
    """One GPU's memory use in bytes, in total and by pid, and its utilisation."""

    used: int = 0
    by_process: dict[int, int] = {}
    percent: int | None = None
    fault: str | None = None
    """Why no job can use it now."""


@contextmanager
def session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def figure(call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns NVML's answer, or None if it has none. Raises if the card itself has failed."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def fault_of(error: pynvml.NVMLError) -> str:
    return _FATAL.get(error.value, f"NVML cannot open it ({error})")


def read(uuids: list[str]) -> dict[str, Reading]:
    """Returns each GPU's current reading by UUID, or nothing if NVML does not start."""
    try:
        with session():
            return {uuid: _reading(uuid) for uuid in uuids}
    except pynvml.NVMLError:
        return {}


def _reading(uuid: str) -> Reading:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        by_process = {
            process.pid: process.usedGpuMemory or 0
            for listing in (
                pynvml.nvmlDeviceGetGraphicsRunningProcesses,
                pynvml.nvmlDeviceGetComputeRunningProcesses,
            )
            for process in figure(listing, handle) or ()
        }
        memory = figure(pynvml.nvmlDeviceGetMemoryInfo, handle)
        rates = figure(pynvml.nvmlDeviceGetUtilizationRates, handle)
        used = memory.used if memory else sum(by_process.values())
        return Reading(used, by_process, rates and rates.gpu, _memory_fault(handle))
    except pynvml.NVMLError as error:
        return Reading(fault=fault_of(error)) if error.value in _FATAL else Reading()


def _memory_fault(handle: Any) -> str | None:
    """Bad memory is retired by page up to Turing, and by row since Ampere. Both wait for a reset."""
    *_, pending, failed = figure(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0)
    if failed:
        return "it has bad memory that it cannot replace"
    if pending or figure(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle):
        return "it had a memory error, and must be reset"
    return None
