"""Enforcing, by looking, the limits that no cgroup enforces."""

import json
import os
from collections import Counter
from contextlib import suppress

import psutil

from fetchml_ray.model.files import locked, write_whole
from fetchml_ray.model.units import format_size
from fetchml_ray.node.folders import AttemptFolder
from fetchml_ray.node.runtimes.launch import Launch
from fetchml_ray.node.runtimes.processes import find_init


def choose_cores(folder: AttemptFolder, count: int | None) -> list[int] | None:
    """The cores to which the fewest of this node's other jobs are pinned."""
    if not count or not hasattr(os, "sched_getaffinity"):
        return None
    attempts = folder.path.parent
    with locked(attempts.with_suffix(".lock")):
        pinned: Counter[int] = Counter()
        for other in map(AttemptFolder, attempts.iterdir()):
            with suppress(FileNotFoundError):
                pinned.update(
                    [] if other.outcome.exists() else json.loads(other.cores.read_bytes())
                )
        cores = sorted(os.sched_getaffinity(0), key=lambda core: (pinned[core], core))[:count]
        write_whole(folder.cores, json.dumps(cores), durable=False)
    return cores


class Watchdog:
    def __init__(self, launch: Launch, cores: list[int] | None) -> None:
        self._launch, self._cores = launch, cores
        self._init: psutil.Process | None = None
        needed = launch.gpu_memory or cores
        self.interval = 0.25 if launch.watch_memory else 1 if needed else None

    def check(self) -> str | None:
        """What the job has overdrawn, if anything."""
        self._init = self._init or find_init(self._launch.init)
        try:
            processes = self._init.children(recursive=True) if self._init else []
        except psutil.Error:
            return None
        # Some container runtimes reset the affinity that the keeper passed down.
        for process in processes if self._cores else ():
            with suppress(psutil.Error):
                if not set(process.cpu_affinity()) <= set(self._cores or ()):
                    process.cpu_affinity(self._cores or [])
        return self._memory(processes) or self._gpu_memory(processes)

    def _memory(self, processes: list[psutil.Process]) -> str | None:
        limit = self._launch.memory
        if not (limit and self._launch.watch_memory) or resident(processes) <= limit:
            return None
        # Resident sizes count shared pages once for each data loader. This is exact, and slower.
        used = 0
        for process in processes:
            with suppress(psutil.Error):
                info = process.memory_full_info()
                used += getattr(info, "pss", info.uss)
        return _overdrawn(used, limit, "memory")

    def _gpu_memory(self, processes: list[psutil.Process]) -> str | None:
        if not self._launch.gpu_memory:
            return None
        from fetchml_ray.node.gpus import nvidia

        readings = nvidia.read(self._launch.gpu_uuids).values()
        used = sum(each.by_process.get(p.pid, 0) for each in readings for p in processes)
        return _overdrawn(used, self._launch.gpu_memory, "gpu_memory")


def resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _overdrawn(used: int, limit: int, key: str) -> str | None:
    if used <= limit:
        return None
    return f"it used {format_size(used)}, and its {key} is {format_size(limit)}"
