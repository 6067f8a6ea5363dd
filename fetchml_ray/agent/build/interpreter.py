"""Finding or downloading the Python version that a job asks for, with uv."""

import json
import subprocess
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from uv import find_uv_bin

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.model.errors import BuildFailed
from fetchml_ray.protocol.facts import NodeFacts, Python

_DESCRIBE_SCRIPT = (
    "import json, os, platform, sys; "
    "print(json.dumps([os.path.realpath(sys.executable), platform.python_version(), sys.base_prefix]))"
)
_cache: dict[str, Python] = {}


def find_python(facts: NodeFacts, request: str | None) -> Python | None:
    """Finds an installed Python that matches a version (`3.11`) or a range (`>=3.10`)."""
    try:
        allowed = SpecifierSet(
            f"=={request}.*" if request and request[0].isdigit() else request or ""
        )
    except InvalidSpecifier:
        raise BuildFailed(f"{request!r} is not a version of Python, or a range of them") from None
    if not request or facts.base_python.version in allowed:
        return facts.base_python
    if request not in _cache or not Path(_cache[request].executable).exists():
        command = [find_uv_bin(), "python", "find", "--system", "--no-project", request]
        done = subprocess.run(command, capture_output=True, text=True, cwd="/")
        if done.returncode:
            return None
        output = subprocess.check_output([done.stdout.strip(), "-I", "-c", _DESCRIBE_SCRIPT])
        executable, version, prefix = json.loads(output)
        folders = {prefix, str(Path(prefix).resolve())} - {"/usr", "/usr/local"}
        _cache[request] = Python(executable, version, tuple(sorted(folders)))
    return _cache[request]


def fetch_python(build: BuildFolder, facts: NodeFacts, request: str) -> Python:
    """Downloads a matching Python with uv."""
    failure = (
        f"Python {request} is not on {facts.name}, and uv could not fetch it; install it there"
    )
    build.run([find_uv_bin(), "python", "install", "--no-bin", request], failure)
    if not (python := find_python(facts, request)):
        raise BuildFailed(failure)
    return python
