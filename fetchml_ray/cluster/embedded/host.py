"""The parent of an embedded Ray node: `python -m fetchml_ray.cluster.embedded.host RAY_START_ARGV...`.

It leads a session that holds Ray's processes and no others, so it can end exactly those. It also
reaps them, for a dead raylet that is not reaped keeps its actors alive. Unlike `ray start --block`
it does not end the cluster, and every job, when only the dashboard or a log monitor dies.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from fetchml_ray.cluster.embedded.tidying import keep_tidy
from fetchml_ray.system.subreaper import adopt_orphans

_VITAL = ("raylet", "gcs_server")


def _members(session: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == session:
                process = psutil.Process(pid)
                found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _vital() -> list[psutil.Process]:
    found = []
    for process in _members(os.getpid()):
        with suppress(psutil.Error):
            found += [process] if process.name() in _VITAL else []
    return found


def end_session(session: int) -> None:
    while members := _members(session):
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        _reap()


def main(argv: list[str]) -> None:
    adopt_orphans()
    told = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told.set())
    try:
        starting = subprocess.Popen(argv, stdout=sys.stderr)
        # A start can take minutes, and `down` must not have to wait for it.
        while starting.poll() is None:
            if told.wait(0.02):
                return
        if starting.returncode:
            return
        vital = _vital()
        print("started", flush=True)
        threading.Thread(target=keep_tidy, args=(argv, os.environ), daemon=True).start()
        while not told.wait(0.25) and all(process.is_running() for process in vital):
            _reap()
        # A raylet that is asked tells the head that it leaves, which spares the head a long wait.
        if len(vital) == 1:
            with suppress(psutil.Error):
                vital[0].terminate()
                vital[0].wait(5)
    finally:
        end_session(os.getpid())


if __name__ == "__main__":
    main(sys.argv[1:])
