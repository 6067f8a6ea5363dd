"""Finding and ending the processes of one attempt, and no others."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

MARK = "FETCH_ML_ATTEMPT_MARK"
"""Set for a job with no container. It finds the job's processes once they have no keeper."""


def _alive(process: psutil.Process) -> bool:
    """The leader of a group of threads shows as a zombie while the others still run."""
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def _those(test: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            if test(process := psutil.Process(pid)):
                found.append(process)
    return found


def _members(mark: str, descendants: bool) -> list[psutil.Process]:
    own = set(psutil.Process().children(recursive=True)) if descendants else set()
    return _those(
        lambda p: (p in own or p.environ().get(MARK) == mark) and p.pid != os.getpid() and _alive(p)
    )


def signal_all(mark: str, number: int, descendants: bool = True) -> int:
    """Returns how many were signalled. `descendants` is for a caller that has only the job's."""
    count = 0
    for process in _members(mark, descendants):
        with suppress(psutil.Error):
            process.send_signal(number)
            count += 1
    return count


def end_all(mark: str, descendants: bool = True) -> None:
    while signal_all(mark, signal.SIGKILL, descendants):
        time.sleep(0.005)


def is_running(argv: list[str]) -> bool:
    """Whether some process has these arguments. The program may have run itself anew."""
    return bool(_those(lambda process: process.cmdline()[1:] == argv[1:]))


def find_init(init: list[str]) -> psutil.Process | None:
    """The job's processes are those under it, which leaves out the engine's own."""
    found = _those(lambda process: process.cmdline()[: len(init)] == init)
    # Its subshells have the same command line.
    with suppress(psutil.Error):
        return next((p for p in found if p.ppid() not in {other.pid for other in found}), None)
    return None
