"""Removing a container that may still be starting."""

import subprocess
import time
from collections.abc import Callable

_MAX_FAILURES = 20


def remove_container(remove: list[str], client_runs: Callable[[], bool]) -> None:
    """Repeats the removal until the client has exited, then once more.

    Killing the client instead can leave a half-made container that podman no longer lists.
    If podman keeps failing we stop, as the closed lifeline has ended the job by then.
    """
    failures = 0
    while failures < _MAX_FAILURES:
        last = not client_runs()
        try:
            failed = subprocess.run(remove, capture_output=True, cwd="/").returncode != 0
        except OSError:
            failed = True
        if last and not failed:
            return
        failures += last
        time.sleep(0.1 if failed else 0.01)
