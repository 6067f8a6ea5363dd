"""Detecting NVIDIA GPUs and reading their usage, through NVML."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pynvml

from fetchml_ray.protocol.facts import Gpu

_SHARED_DEVICES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")


class Reading(NamedTuple):
    """One GPU's memory use in bytes, in total and by pid, and its utilisation."""

    used: int
    by_process: dict[int, int]
    percent: int


@contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def detect() -> list[Gpu]:
    try:
        with _session():
            return [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def _gpu(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    # The device's number is the minor number, which need not be the index.
    own = f"/dev/nvidia{pynvml.nvmlDeviceGetMinorNumber(handle)}"
    return Gpu(
        index=index,
        vendor="nvidia",
        model=pynvml.nvmlDeviceGetName(handle),
        ray_id=str(index),
        found_by="NVML",
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        memory=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        devices=(own, *(device for device in _SHARED_DEVICES if Path(device).exists())),
    )


def read(uuids: list[str]) -> dict[str, Reading]:
    """Returns each GPU's current usage by UUID, or nothing if NVML fails."""
    try:
        with _session():
            return {uuid: _reading(uuid) for uuid in uuids}
    except pynvml.NVMLError:
        return {}


def _reading(uuid: str) -> Reading:
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    by_process = {process.pid: process.usedGpuMemory or 0 for process in processes}
    percent = 0
    # A card that is split into instances does not say.
    with suppress(pynvml.NVMLError):
        percent = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    return Reading(pynvml.nvmlDeviceGetMemoryInfo(handle).used, by_process, percent)
