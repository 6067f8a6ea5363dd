"""Writing a job's output to its log, up to a limit, without ever holding the job up."""

import os
from pathlib import Path

from fetchml_ray.system.units import MB, format_size

_TAIL = MB


class LogSink:
    def __init__(self, path: Path, limit: int) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._room = limit
        self._cause = f"it passed max_log_size ({format_size(limit)})"
        self._tail = bytearray()
        self._dropped = 0

    def write(self, data: bytes) -> None:
        try:
            while data and self._room:
                written = os.write(self._file, data[: self._room])
                self._room -= written
                data = data[written:]
        except OSError as error:
            self._room, self._cause = 0, f"it could not be written ({error.strerror})"
        self._tail += data
        if len(self._tail) > _TAIL:
            self._dropped += len(self._tail) - _TAIL
            del self._tail[:-_TAIL]

    def close(self) -> str | None:
        """Adds what was held back. Returns what the log lacks, if anything."""
        gap = f"\n[fetchml: {format_size(self._dropped)} left out]\n" if self._dropped else ""
        try:
            with os.fdopen(self._file, "ab") as stream:
                stream.write(gap.encode() + self._tail)
        except OSError:
            self._dropped += len(self._tail)
        return (
            f"the log lacks {format_size(self._dropped)}: {self._cause}" if self._dropped else None
        )
