"""Detecting a stalled job: one that writes no output, metrics or files."""

import time
from contextlib import suppress

from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.system.scan import scan_folder


class StallWatch:
    def __init__(self, folder: AttemptFolder, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        self._active_at = time.time()

    def stalled(self) -> bool:
        """Whether the job has been idle for longer than the timeout.

        Scanning its folders is slow, so that is done only if the log and the tracker show no
        activity.
        """
        for file in (self._folder.log, self._folder.sign_of_life):
            with suppress(FileNotFoundError):
                self._active_at = max(self._active_at, file.stat().st_mtime)
        if time.time() - self._active_at > self._timeout:
            files = scan_folder(self._folder.job).found.values()
            written = [info.modified_ns / 1e9 for info in files]
            self._active_at = max(
                [self._active_at, *(at for at in written if at < time.time() + 1)]
            )
        return time.time() - self._active_at > self._timeout
