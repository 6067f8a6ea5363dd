"""From an order and a node's facts to a launch. Nothing here touches the machine."""

import math

from fetchml_ray.model.spec import JobSpec
from fetchml_ray.node.facts import Facts
from fetchml_ray.node.runtimes.container import contain
from fetchml_ray.node.runtimes.launch import Launch
from fetchml_ray.node.runtimes.order import Order
from fetchml_ray.node.runtimes.processes import MARK
from fetchml_ray.node.runtimes.trackers import is_tunnelled
from fetchml_ray.node.runtimes.view import job_command, job_variables, view_of


def required_features(spec: JobSpec) -> list[str]:
    """What a node must offer, so that the job never gets less than it asked for."""
    box, features = spec.sandbox, [f"mount:{mount.source}" for mount in spec.mounts]
    if spec.runtime in ("podman", "docker"):
        features.append(spec.runtime)
    elif box.user_namespace:
        features.append("podman")
    elif spec.image or box.requested:
        features.append("container")
    else:
        return features
    if box.uid is not None or box.gid is not None:
        features.append("docker-uid" if spec.runtime == "docker" else "podman")
    if spec.resources.any_gpu:
        features.append("image-gpu" if spec.image else "container-gpu")
    return features


def choose_runtime(spec: JobSpec, facts: Facts) -> tuple[str, list[str]]:
    """The runtime, and what the user should know about its limits on this node."""
    notices, runtime, problem = [], str(spec.runtime), facts.podman_problem
    if spec.resources.any_gpu and facts.podman and "container-gpu" not in facts.features:
        problem = "an Apple GPU cannot enter a container"
    if runtime == "auto" and not problem:
        runtime = "podman"
    elif runtime == "auto" and (spec.image or spec.sandbox.requested):
        runtime = "docker"
    elif runtime == "auto":
        runtime = "process"
        notices.append(f"the job is not isolated: it runs as a plain process because {problem}")
    engine = facts.engine(runtime)
    enforced = engine.controllers if engine else frozenset()
    if spec.resources.cpus and "cpu" not in enforced:
        notices.append("no cgroup caps the job's CPUs here, so it is pinned to whole cores")
    if spec.resources.memory and "memory" not in enforced:
        notices.append("no cgroup caps the job's memory here, so it is checked four times a second")
    if not engine and any(not mount.writable for mount in spec.mounts):
        notices.append("without a container, nothing keeps the job from changing its mounts")
    for key in ("processes", "open_files"):
        if (getattr(spec.sandbox, key) or 0) > getattr(facts, key):
            notices.append(
                f"sandbox.{key} is held to this node's own limit of {getattr(facts, key)}"
            )
    return runtime, notices


def plan_launch(order: Order, facts: Facts) -> Launch:
    spec, engine, view = order.spec, facts.engine(order.runtime), view_of(order, facts)
    folder = facts.work.attempt(order.job, order.attempt)
    cpus, enforced = spec.resources.cpus, engine.controllers if engine else frozenset()
    launch = Launch(
        runtime=order.runtime,
        command=job_command(order, view),
        argv=[],
        init=[],
        remove=[],
        folder=str(folder.path),
        workdir=view.workdir(order),
        variables=job_variables(order, facts, view),
        secrets=spec.run_secrets,
        stop_signal=spec.stop.signal,
        grace=spec.stop.grace,
        max_log_size=order.max_log_size,
        timeout=spec.timeout,
        memory=spec.resources.memory,
        watch_memory=bool(spec.resources.memory) and "memory" not in enforced,
        cores=math.ceil(cpus) if cpus and "cpu" not in enforced else None,
        in_cgroup="memory" in enforced,
        stall_timeout=spec.stall_timeout,
        relay=order.supplies.relay[:2] if order.supplies.relay and is_tunnelled(order) else None,
        serve_on=order.supplies.address if spec.jupyter else None,
        gpu_memory=spec.resources.gpu_memory,
        gpu_uuids=[gpu.uuid for gpu in order.gpus if gpu.vendor == "nvidia" and gpu.uuid],
    )
    if order.runtime != "process":
        assert engine, "a job is placed only on a node that has its engine"
        return contain(launch, order, facts, engine, view)
    init = [facts.python.executable, "-I", "-m", f"{__package__}.process", str(folder.control)]
    argv = [*init, launch.workdir, *launch.command]
    return launch._replace(
        argv=argv, init=init, variables={**launch.variables, MARK: launch.folder}
    )
