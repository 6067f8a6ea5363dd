"""The podman command that runs a job in the sandbox, on an image or on a host root."""

from dataclasses import replace

from fetchml_ray.model.errors import FetchError
from fetchml_ray.node.facts import Facts, Podman
from fetchml_ray.node.gpus.handover import container_devices
from fetchml_ray.node.runtimes.launch import Launch
from fetchml_ray.node.runtimes.order import Order
from fetchml_ray.node.runtimes.view import View

LABEL = "io.fetchml.node"
CONTROL = "/fetchml/control"
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def view(order: Order, facts: Facts) -> View:
    # An environment keeps its path, which is written into its scripts.
    environment = str(facts.work.environments / order.environment) if order.environment else None
    path = None if order.image else _SYSTEM_PATH
    return View("/job", "/tmp", "/fetchml/cache", environment, path, in_container=True)


def contain(launch: Launch, order: Order, facts: Facts) -> Launch:
    podman = facts.podman
    if podman is None:
        raise FetchError(f"the job needs podman, and {facts.podman_problem}")
    name = f"fetchml-{facts.work.label}-{order.job}.{order.attempt}"
    init = ["sh", f"{CONTROL}/init.sh"]
    argv = [
        *podman.command,
        "run",
        "--rm",
        f"--name={name}",
        f"--label={LABEL}={facts.work.label}",
        "--log-driver=none",
        "--http-proxy=false",
        *_sandbox(order, facts, podman),
        *_limits(order, facts, podman),
        *(f"--device={device}" for device in container_devices(order.gpus, bool(order.image))),
        *(f"--volume={':'.join(mount)}" for mount in _mounts(order, facts)),
        f"--workdir={launch.workdir}",
        *(f"--env={variable}={value}" for variable, value in launch.variables.items()),
        # With no value, podman takes it from its own environment, off the command line.
        *(f"--env={secret}" for secret in launch.secrets),
        f"--entrypoint={init[0]}",
        *(
            ["--pull=never", "--no-healthcheck", "--image-volume=ignore", order.image]
            if order.image
            else ["--rootfs", str(facts.work.host_root)]
        ),
        init[1],
        *launch.command,
    ]
    return replace(launch, argv=argv, init=init, remove=remove_command(podman, name))


def remove_command(podman: Podman, name: str) -> list[str]:
    return [*podman.command, "rm", "--force", "--time=0", "--ignore", name]


def _sandbox(order: Order, facts: Facts, podman: Podman) -> list[str]:
    network = order.spec.sandbox.network or "private"
    flags = [
        "--cap-drop=all",
        "--security-opt=no-new-privileges",
        # Under SELinux the other choice is to relabel the node's /usr.
        "--security-opt=label=disable",
        "--read-only",
        f"--network={podman.private_network if network == 'private' else network}",
    ]
    # The job runs as the node's user, whatever the image says, so that its files are that user's.
    # Rootless, that user is uid 0 inside: keeping the id would copy the image to change owners.
    if podman.rootless and not order.image:
        flags += ["--userns=keep-id", f"--user={facts.uid}:{facts.gid}"]
    else:
        flags.append("--user=0:0")
    if podman.rootless and any(gpu.vendor == "amd" for gpu in order.gpus):
        flags.append("--group-add=keep-groups")
    return flags


def _limits(order: Order, facts: Facts, podman: Podman) -> list[str]:
    resources = order.spec.resources
    flags = [
        f"--ulimit=nofile={facts.open_files}:{facts.open_files}",
        f"--ulimit=nproc={facts.processes}:{facts.processes}",
        f"--shm-size={resources.memory or facts.memory // 2}",
    ]
    if "pids" in podman.controllers:
        flags.append(f"--pids-limit={facts.processes}")
    if resources.cpus and "cpu" in podman.controllers:
        flags.append(f"--cpus={resources.cpus:g}")
    if "memory" in podman.controllers:
        # Swap can be ruled out only beside a limit, so the machine's memory stands in for none.
        memory = resources.memory or facts.memory
        flags += [f"--memory={memory}", f"--memory-swap={memory}"]
    return flags


def _mounts(order: Order, facts: Facts) -> list[tuple[str, str, str]]:
    work, inside = facts.work, view(order, facts)
    folder = work.attempt(order.job, order.attempt)
    mounts = [
        (str(folder.job), inside.job, "rw"),
        (str(folder.tmp), inside.tmp, "rw"),
        (str(folder.control), CONTROL, "ro"),
    ]
    if order.spec.cache:
        mounts.append((str(work.cache(order.user)), inside.cache, "rw"))
    if inside.environment:
        mounts.append((inside.environment, inside.environment, "ro"))
    if not order.image:
        python = facts.base_python if order.environment else facts.python
        mounts += [(path, path, "ro") for path in (*facts.host_files, *python.folders)]
    return mounts
