"""Compiling a cached environment in the background.

A job cannot write bytecode into its read-only environment, and imports are slow without it.
Compiling takes several times as long as installing, so the first job does not wait for it.
"""

import subprocess
import threading
from pathlib import Path

from fetchml_ray.system.files import write_whole

_COMPILED_MARKER = "fetchml-compiled"
_compiling: set[Path] = set()


def compile_later(folder: Path, python: str, after: float = 0) -> None:
    """Starts compiling in `after` seconds, unless that is already done or under way."""
    if folder not in _compiling and not (folder / _COMPILED_MARKER).exists():
        _compiling.add(folder)
        timer = threading.Timer(after, _compile, [folder, python])
        timer.daemon = True
        timer.start()


def _compile(folder: Path, python: str) -> None:
    """With the Python beneath it, since the environment's own would run its packages' start-up hooks."""
    command = [python, "-I", "-S", "-m", "compileall", "-qq", f"{folder}/lib"]
    done = subprocess.run(["nice", "-n19", *command], capture_output=True)
    if done.returncode >= 0 and folder.exists():
        write_whole(folder / _COMPILED_MARKER, "", durable=False)
    _compiling.discard(folder)
