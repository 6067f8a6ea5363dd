"""The checks of `fetchml doctor`, which test what this machine can enforce."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fetchml_ray.agent.probe.machine import probe
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Settings, load_settings
from fetchml_ray.protocol.facts import Engine, NodeFacts
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.system.units import counted, format_size

_INSTALL_ADVICE = (
    "install podman, runc, slirp4netns and uidmap, give your user a range in /etc/subuid and "
    "/etc/subgid, and run `fetchml restart`"
)
_CGROUP_ADVICE = (
    "boot with cgroup v2, and set `Delegate=cpu memory pids` for systemd's user@.service"
)
_FALLBACKS = {
    "cpu": "no cgroup; a job is pinned to whole cores instead",
    "memory": "no cgroup; a job is checked four times a second instead",
    "pids": "no cgroup; only the limit for the whole user applies",
}


class Finding(NamedTuple):
    fine: bool
    topic: str
    text: str
    fix: str | None = None


def examine(home: Home) -> list[Finding]:
    """Checks the settings, disk, sandbox, limits and GPUs."""
    home.create()
    try:
        settings = load_settings(home.settings)
        found = Finding(True, "settings", str(home.settings))
    except Refused as error:
        settings, found = Settings(), Finding(False, "settings", str(error), "correct that line")
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=home.path) as scratch:
        facts = probe(WorkFolder(Path(scratch), home.id), settings.hardware())
    free = shutil.disk_usage(home.path).free
    has_space = free >= settings.min_free_disk
    disk = Finding(
        has_space,
        "disk",
        f"{format_size(free)} free under {home.path}",
        None if has_space else "free some space",
    )
    docker = [Finding(True, "docker", f"version {facts.docker.version}")] if facts.docker else []
    warnings = filter(None, [home.network_warning, *facts.warnings])
    shared = [Finding(False, "network disk", *text.split("; ", 1)) for text in warnings]
    return [
        found,
        disk,
        *shared,
        *_isolation(facts.podman, facts.podman_problem),
        *docker,
        *_gpus(facts),
    ]


def _isolation(podman: Engine | None, problem: str | None) -> Iterator[Finding]:
    if podman:
        how = "rootless" if podman.rootless else "as root"
        yield Finding(
            True, "sandbox", f"podman {podman.version}, {how}, ran a job in the default sandbox"
        )
    else:
        yield Finding(
            False,
            "sandbox",
            f"jobs run as plain processes, not isolated: {problem}",
            _INSTALL_ADVICE,
        )
    for controller, fallback in _FALLBACKS.items():
        topic = "process limit" if controller == "pids" else f"{controller} limit"
        if podman and controller in podman.controllers:
            yield Finding(True, topic, "enforced by a cgroup")
        else:
            yield Finding(
                False, topic, fallback, _CGROUP_ADVICE if podman else "get the sandbox to work"
            )


def _gpus(facts: NodeFacts) -> Iterator[Finding]:
    models = ", ".join(sorted({gpu.model for gpu in facts.gpus}))
    found = f"{counted(len(facts.gpus), 'GPU')} ({models}): " if facts.gpus else ""
    yield Finding(True, "GPUs", found + facts.gpus_found_by)
    if facts.podman and "container-gpu" in facts.features and "image-gpu" not in facts.features:
        fix = "with the NVIDIA Container Toolkit, `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
        yield Finding(
            False,
            "GPUs in images",
            "there is no CDI spec, so only jobs with no image get a GPU",
            fix,
        )
