"""Starting and stopping this machine's cluster, through a process that inherits next to nothing."""

import json
import os
import re
import subprocess
import sys
from typing import Any

from fetchml_ray.model.errors import FetchError, Refused
from fetchml_ray.model.home import Home
from fetchml_ray.system.text import last_lines

_INHERITED = re.compile(
    r"""PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|DBUS_SESSION_BUS_ADDRESS|LD_LIBRARY_PATH
    |SSL_CERT_\w+|\w+_CA_BUNDLE|GIT_SSL_CAINFO|SSH_AUTH_SOCK|(?i:(https?|all|no)_proxy)
    |(UV|PIP|MAMBA|CONTAINERS)_\w+|CONDA(RC|_EXE|_PKGS_DIRS|_SSL_VERIFY)|DOCKER_(HOST|CONFIG)
    |(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|MLFLOW_TRACKING_(USERNAME|PASSWORD|TOKEN)
    |FETCH_ML_(GPU_\w+|TOTAL_CPU)|RAY_(ADDRESS|AUTH_\w+|TMPDIR|ENABLE_WINDOWS_OR_OSX_CLUSTER|[a-z]\w+)""",
    re.VERBOSE,
)
"""A cluster outlives the shell that started it, and must not keep that shell's secrets."""


def launch(home: Home, action: str, **options: Any) -> None:
    variables = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    done = subprocess.run(
        [sys.executable, "-I", "-m", "fetchml_ray.cluster", action, json.dumps(options)],
        env={**variables, "FETCH_ML_HOME": str(home.path)},
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
    )
    if done.returncode == 2 and done.stdout:
        raise Refused(done.stdout.decode(errors="replace").strip())
    if b"No module named" in done.stderr:
        raise Refused(
            f"{last_lines(done.stderr, 1)}. Install fetchml_ray in a virtual environment: "
            "its processes see neither `pip install --user` nor PYTHONPATH."
        )
    if done.returncode:
        raise FetchError(f"`{action}` failed:\n{last_lines(done.stderr, 3)}")
