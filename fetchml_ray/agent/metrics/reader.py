"""Reading what is new of a task's metrics and usage, for one report."""

import json
import threading
from contextlib import suppress
from pathlib import Path

from cachetools import TTLCache

from fetchml_ray.agent.metrics.metrics_file import read_metrics_file
from fetchml_ray.agent.metrics.patterns import read_log
from fetchml_ray.agent.metrics.tool_files import ToolFiles
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.report import Readings, TaskQuery

_FORGET_AFTER_S = 3600


class MetricReaders:
    """Serves all of a node's tasks. Each task may be read by only one thread at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tool_files: TTLCache[Path, ToolFiles] = TTLCache(10_000, _FORGET_AFTER_S)

    def read(self, query: TaskQuery, ended: bool) -> Readings:
        folder, readings = AttemptFolder(query.folder), Readings(query.cursor)
        if query.patterns:
            read_log(readings, folder, query, ended)
        read_metrics_file(readings, folder, ended)
        # It is taken out meanwhile, so that after an error the next report starts from the journal.
        with self._lock:
            tool_files = self._tool_files.pop(folder.path, None)
        tool_files = tool_files or ToolFiles(folder)
        tool_files.read(readings, query, ended)
        if readings.more or not ended:
            with self._lock:
                self._tool_files[folder.path] = tool_files
        with suppress(OSError, ValueError):
            readings.usage = json.loads(folder.usage.read_bytes())
        return readings
