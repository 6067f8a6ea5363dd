"""Whether podman works on this node, found out by running a job in the default sandbox."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.files import remove_tree
from fetchml_ray.model.spec import JobSpec
from fetchml_ray.model.text import last_lines
from fetchml_ray.model.units import MB
from fetchml_ray.node.facts import Facts, Podman
from fetchml_ray.node.runtimes.hostroot import make_host_root
from fetchml_ray.node.runtimes.order import Order
from fetchml_ray.node.runtimes.plan import plan_launch
from fetchml_ray.node.stage import stage_attempt
from fetchml_ray.node.supervision import Supervision

_PATIENCE = 60


def check_podman(facts: Facts) -> Podman:
    program = shutil.which("podman")
    if not program:
        raise FetchError("podman is not installed")
    if not facts.platform.startswith("linux"):
        raise FetchError("podman's containers run in a virtual machine on this system")
    if ":" in str(facts.work.path):
        raise FetchError(f"podman cannot mount a path with a colon, such as {facts.work.path}")
    make_host_root(facts)
    try:
        return _tried(facts, (program,))
    except FetchError:
        # crun, the usual default, refuses machines that mix both versions of cgroups.
        if not (runc := shutil.which("runc")):
            raise
        return _tried(facts, (program, f"--runtime={runc}"))


def _tried(facts: Facts, command: tuple[str, ...]) -> Podman:
    podman = _described(command)
    spec = JobSpec(command=[facts.python.executable, "-S", "-c", "pass"], cache=False)
    order = Order(f"check{os.urandom(4).hex()}", 1, "", spec, "podman", max_log_size=MB)
    folder = facts.work.attempt(order.job, 1)
    stage_attempt(folder, facts.work.content, None, None)
    supervision = Supervision()
    try:
        supervision.start(plan_launch(order, replace(facts, podman=podman)), {})
        outcome = supervision.wait(_PATIENCE)
        if outcome is None:
            raise FetchError(f"podman did not run a container within {_PATIENCE} s")
        if outcome.reason:
            said = outcome.detail or last_lines(folder.log.read_bytes(), 3)
            raise FetchError(f"podman cannot run the sandbox ({said})")
    finally:
        supervision.abandon()
        remove_tree(folder.path)
    return podman


def _described(command: tuple[str, ...]) -> Podman:
    try:
        done = subprocess.run(
            [*command, "info", "--format=json"], capture_output=True, timeout=_PATIENCE, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FetchError(f"`podman info` fails ({error})") from None
    if done.returncode:
        raise FetchError(f"`podman info` fails ({last_lines(done.stderr, 2)})")
    info = json.loads(done.stdout)
    host = info["host"]
    rootless = host["security"]["rootless"]
    ignored = rootless and host["cgroupVersion"] == "v1"
    # A bridge would change the node's firewall, and would let jobs reach each other.
    has_pasta = not shutil.which("slirp4netns") and shutil.which("pasta")
    return Podman(
        command=command,
        version=info["version"]["Version"],
        rootless=rootless,
        private_network="pasta" if has_pasta else "slirp4netns",
        controllers=frozenset(() if ignored else host["cgroupControllers"] or ()),
        nvidia_cdi=any(any(Path(at).glob("nvidia*")) for at in ("/etc/cdi", "/var/run/cdi")),
    )
