"""Which container engines work on this node. podman must run a job in the default sandbox."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fetchml_ray.agent.attempt.stage import stage_attempt
from fetchml_ray.agent.probe.host_root import make_host_root
from fetchml_ray.launch.plan import plan_launch
from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.protocol.facts import Engine, NodeFacts
from fetchml_ray.protocol.launch_request import LaunchRequest
from fetchml_ray.runner.supervision import Supervision
from fetchml_ray.system.files import remove_tree
from fetchml_ray.system.machine import network_file_system
from fetchml_ray.system.text import last_lines
from fetchml_ray.system.units import MB

_TIMEOUT_S = 60
CHECK_PREFIX = "check"
"""Starts the id of the trivial job, which no real job's id does."""


def check_podman(facts: NodeFacts) -> Engine:
    program = shutil.which("podman")
    if not program:
        raise FetchError("podman is not installed")
    if not facts.platform.startswith("linux"):
        raise FetchError("podman's containers run in a virtual machine on this system")
    if ":" in str(facts.work.path):
        raise FetchError(f"podman cannot mount a path with a colon, such as {facts.work.path}")
    make_host_root(facts, facts.work.host_root)
    try:
        return _tried(facts, (program,))
    except FetchError:
        # crun, the usual default, refuses machines that mix both versions of cgroups.
        if not (runc := shutil.which("runc")):
            raise
        return _tried(facts, (program, f"--runtime={runc}"))


def podman_store_warning() -> str | None:
    """Says so if podman keeps its images on a network file system."""
    if not (program := shutil.which("podman")):
        return None
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    store = Path(data, "containers/storage") if os.getuid() else Path("/var/lib/containers/storage")
    # Asking takes as long as a container's start, so it is done only where there is cause.
    if network_file_system(store) or os.environ.get("CONTAINERS_STORAGE_CONF"):
        with suppress(FetchError):
            store = Path(_info("podman", [program, "info", "--format=json"])["store"]["graphRoot"])
    kind = network_file_system(store)
    return kind and (
        f"podman's store {store} is on a network file system ({kind}), which it does not support; "
        "set graphroot in ~/.config/containers/storage.conf to a local disk"
    )


def _tried(facts: NodeFacts, command: tuple[str, ...]) -> Engine:
    podman = _described(command)
    try_sandbox(replace(facts, podman=podman))
    return podman


def try_sandbox(facts: NodeFacts) -> None:
    """Runs a trivial job under podman, or without it as a plain process. Raises if that fails."""
    runtime, what = ("podman", "podman") if facts.podman else ("process", "this node")
    spec = JobSpec(command=[facts.python.executable, "-S", "-c", "pass"], cache=False)
    request = LaunchRequest(f"{CHECK_PREFIX}{os.urandom(4).hex()}", 1, "", spec, runtime, MB)
    folder, supervision = facts.work.attempt(request.job, 1), Supervision()
    try:
        stage_attempt(request, facts, facts.work.content, None)
        supervision.start(plan_launch(request, facts), {})
        outcome = supervision.wait(_TIMEOUT_S)
        if outcome is None:
            raise FetchError(f"{what} did not run a trivial job within {_TIMEOUT_S} s")
        if outcome.reason:
            said = outcome.detail or last_lines(folder.log.read_bytes(), 3)
            raise FetchError(
                f"{what} cannot run {'the sandbox' if facts.podman else 'a job'} ({said})"
            )
    finally:
        supervision.abandon()
        remove_tree(folder.path)


def _info(name: str, command: list[str]) -> Any:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, cwd="/")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FetchError(f"`{name} info` fails ({error})") from None
    if done.returncode:
        raise FetchError(f"`{name} info` fails ({last_lines(done.stderr, 2)})")
    return json.loads(done.stdout)


def _described(command: tuple[str, ...]) -> Engine:
    info = _info("podman", [*command, "info", "--format=json"])
    host = info["host"]
    rootless = host["security"]["rootless"]
    ignored = rootless and host["cgroupVersion"] == "v1"
    # A bridge would change the node's firewall, and would let jobs reach each other.
    has_pasta = not shutil.which("slirp4netns") and shutil.which("pasta")
    return Engine(
        name="podman",
        command=command,
        version=info["version"]["Version"],
        rootless=rootless,
        private_network="pasta" if has_pasta else "slirp4netns",
        controllers=frozenset(() if ignored else host["cgroupControllers"] or ()),
        nvidia_cdi=_has_cdi(),
    )


def check_docker(facts: NodeFacts) -> Engine:
    address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not address.startswith("unix://") or not facts.platform.startswith("linux"):
        raise FetchError("docker's containers do not run on this machine itself")
    if not Path(address.removeprefix("unix://")).exists():
        raise FetchError(f"docker does not listen at {address}")
    command = (facts.python.executable, "-I", "-m", "fetchml_ray.runner.docker")
    info = _info("docker", [*command, "info"])
    is_podman = info["IsPodman"]
    limits = {"cpu": "CpuCfsQuota", "memory": "MemoryLimit", "pids": "PidsLimit"}
    return Engine(
        name="docker",
        command=command,
        version=info["ServerVersion"],
        rootless="name=rootless" in (info["SecurityOptions"] or ()),
        private_network="slirp4netns" if is_podman else "bridge",
        controllers=frozenset(name for name, key in limits.items() if info.get(key)),
        nvidia_cdi=_has_cdi() and not is_podman,
    )


def _has_cdi() -> bool:
    return any(any(Path(at).glob("nvidia*")) for at in ("/etc/cdi", "/var/run/cdi"))
