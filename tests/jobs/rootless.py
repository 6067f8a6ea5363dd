"""Making a lab run everything as an ordinary user, and so podman rootless."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests import needs


@contextmanager
def as_ordinary_user(lab):
    """The user must be able to reach the lab's folder, which becomes theirs."""
    user, folder = os.environ.get("FETCH_ML_TEST_ROOTLESS_USER"), lab.folder
    needs.need(user and os.getuid() == 0, "root, and a user named in FETCH_ML_TEST_ROOTLESS_USER")
    lab.prefix += [sys.executable, Path(__file__).with_name("become.py"), user, folder]
    lab.variables |= {"HOME": str(folder), "USER": user, "LOGNAME": user}
    lab.variables["XDG_RUNTIME_DIR"] = str(folder / "run")
    for name in ("run", "empty"):
        (folder / name).mkdir()
    subprocess.run(["chown", "-R", f"{user}:", folder], check=True)
    try:
        yield lab
    finally:
        # This ends the process that holds the user namespace open.
        lab.cli("system", "migrate", program="podman", code=None)
