"""Printing the Python stacks of a running job, from outside it, with py-spy."""

import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from fetchml_ray.model.errors import Refused
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.launch import Launch
from fetchml_ray.runner.reaper import has_keeper
from fetchml_ray.system.processes import find_init
from fetchml_ray.system.text import last_lines

_MAX_PROCESSES, _TIMEOUT_S = 64, 20
_NOT_ALLOWED = (
    "the node's user may not look into it; run the job under podman, "
    "or there run `sudo sysctl kernel.yama.ptrace_scope=0`"
)


def dump_stacks(folder: AttemptFolder) -> str:
    is_running = has_keeper(folder) and folder.launch.exists()
    init = is_running and find_init(Launch.decode(folder.launch.read_bytes()).init)
    if not init:
        raise Refused("the job is not running just now; try again")
    with suppress(psutil.Error):
        if pythons := list(filter(_is_python, init.children(recursive=True))):
            with ThreadPoolExecutor(16) as pool:
                dumps = list(pool.map(_dump, pythons[:_MAX_PROCESSES]))
            left_out = len(pythons) - len(dumps)
            return "\n".join(
                [*dumps, *[f"{left_out} more processes are left out\n"] * bool(left_out)]
            )
    return "the job has no Python process\n"


def _is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        is_ours = any(word.endswith("/control/forward.py") for word in process.cmdline())
        return not is_ours and Path(process.exe()).name.startswith("python")
    return False


def _dump(process: psutil.Process) -> str:
    """It does not pause the process, which a py-spy that is killed could leave stopped."""
    py_spy = Path(sysconfig.get_path("scripts"), "py-spy")
    command = [str(py_spy), "dump", "--nonblocking", f"--pid={process.pid}"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"Process {process.pid}: py-spy failed ({error})\n"
    if not done.returncode:
        return done.stdout.decode(errors="replace")
    said = last_lines(done.stderr, 3)
    return f"Process {process.pid}: {_NOT_ALLOWED if 'permission' in said.lower() else said}\n"
