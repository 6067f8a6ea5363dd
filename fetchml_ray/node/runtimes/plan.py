"""From an order and a node's facts to a launch. Nothing here touches the machine."""

import math
from dataclasses import replace

from fetchml_ray.model.spec import JobSpec
from fetchml_ray.node.facts import Facts
from fetchml_ray.node.runtimes import podman
from fetchml_ray.node.runtimes.launch import Launch
from fetchml_ray.node.runtimes.order import Order
from fetchml_ray.node.runtimes.processes import MARK
from fetchml_ray.node.runtimes.view import View, job_command, job_variables


def needs_container(spec: JobSpec) -> bool:
    return spec.runtime == "podman" or bool(spec.image) or spec.sandbox.requested


def choose_runtime(spec: JobSpec, facts: Facts, with_gpus: bool) -> tuple[str, list[str]]:
    """The runtime, and what the user should know about its limits on this node."""
    notices = []
    problem = facts.podman_problem
    if with_gpus and facts.podman and "podman-gpu" not in facts.features:
        problem = "an Apple GPU cannot enter a container"
    runtime = "process" if spec.runtime == "process" or problem else "podman"
    if problem and spec.runtime == "auto":
        notices.append(f"the job is not isolated: it runs as a plain process because {problem}")
    enforced = _controllers(runtime, facts)
    if spec.resources.cpus and "cpu" not in enforced:
        notices.append("no cgroup caps the job's CPUs here, so it is pinned to whole cores")
    if spec.resources.memory and "memory" not in enforced:
        notices.append("no cgroup caps the job's memory here, so it is checked four times a second")
    return runtime, notices


def _controllers(runtime: str, facts: Facts) -> frozenset[str]:
    return facts.podman.controllers if facts.podman and runtime == "podman" else frozenset()


def plan_launch(order: Order, facts: Facts) -> Launch:
    spec, work = order.spec, facts.work
    folder = work.attempt(order.job, order.attempt)
    if order.runtime == "podman":
        view = podman.view(order, facts)
    else:
        environment = str(work.environments / order.environment) if order.environment else None
        cache = str(work.cache(order.user))
        view = View(str(folder.job), str(folder.tmp), cache, environment, facts.path, False)
    cpus, enforced = spec.resources.cpus, _controllers(order.runtime, facts)
    launch = Launch(
        runtime=order.runtime,
        command=job_command(order, view),
        argv=[],
        init=[],
        remove=[],
        folder=str(folder.path),
        workdir=view.workdir(order),
        variables=job_variables(order, facts, view),
        secrets=spec.secrets,
        stop_signal=spec.stop.signal,
        grace=spec.stop.grace,
        max_log_size=order.max_log_size,
        timeout=spec.timeout,
        memory=spec.resources.memory,
        watch_memory=bool(spec.resources.memory) and "memory" not in enforced,
        cores=math.ceil(cpus) if cpus and "cpu" not in enforced else None,
        gpu_memory=spec.resources.gpu_memory,
        gpu_uuids=[gpu.uuid for gpu in order.gpus if gpu.vendor == "nvidia" and gpu.uuid],
    )
    if order.runtime == "podman":
        return podman.contain(launch, order, facts)
    init = [facts.python.executable, "-I", "-m", f"{__package__}.process", str(folder.control)]
    argv = [*init, launch.workdir, *launch.command]
    return replace(
        launch, argv=argv, init=init, variables={**launch.variables, MARK: launch.folder}
    )
