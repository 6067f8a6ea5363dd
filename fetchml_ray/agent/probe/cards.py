"""Which GPUs can take no job now: those that have failed, and those that others are using."""

from collections.abc import Sequence

import psutil

from fetchml_ray.protocol.facts import Gpu
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.runner import nvidia
from fetchml_ray.system.units import GB


def failed_cards(gpus: Sequence[Gpu]) -> dict[int, str]:
    """Returns why GPUs cannot be used, by position."""
    watched = _watched(gpus)
    silent = nvidia.Reading(fault="NVIDIA's driver no longer answers")
    readings = nvidia.read(watched) if watched else {}
    faults = {uuid: readings.get(uuid, silent).fault for uuid in watched}
    return {
        position: fault
        for position, gpu in enumerate(gpus)
        if (fault := gpu.problem or faults.get(gpu.uuid or ""))
    }


def _watched(gpus: Sequence[Gpu]) -> list[str]:
    return [gpu.uuid for gpu in gpus if gpu.vendor == "nvidia" and gpu.uuid]


def occupied_cards(work: WorkFolder, gpus: Sequence[Gpu]) -> frozenset[int]:
    """Returns the positions of the GPUs on which other processes use significant memory.

    The threshold allows for what a desktop and the GPU driver use.
    """
    readings = nvidia.read(_watched(gpus))
    occupied = set()
    for position, gpu in enumerate(gpus):
        if reading := readings.get(gpu.uuid or ""):
            ours = sum(used for pid, used in reading.by_process.items() if _is_ours(work, pid))
            if reading.used - ours > max(GB, (gpu.memory or 0) // 10):
                occupied.add(position)
    return frozenset(occupied)


def _is_ours(work: WorkFolder, pid: int) -> bool:
    """Whether a process descends from a job's init process, which names an attempt's folder."""
    try:
        parents = psutil.Process(pid).parents()
        return any(word.startswith(f"{work.attempts}/") for p in parents for word in p.cmdline())
    except psutil.Error:
        return False
