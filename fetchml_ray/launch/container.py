"""The command that runs a job in the sandbox, in podman's words. docker.py understands them too."""

from fetchml_ray.launch.gpus import container_devices
from fetchml_ray.launch.identity import identity
from fetchml_ray.launch.view import View, attachments, borrowed, downloads_of
from fetchml_ray.protocol.facts import Engine, NodeFacts
from fetchml_ray.protocol.launch import Launch
from fetchml_ray.protocol.launch_request import LaunchRequest

LABEL = "io.fetchml.node"
CONTROL = "/fetchml/control"
DEFAULT_OPEN_FILES = 65_536
DEFAULT_PROCESSES = 16_384


def contain(
    launch: Launch, request: LaunchRequest, facts: NodeFacts, engine: Engine, view: View
) -> Launch:
    name = f"fetchml-{facts.work.label}-{request.job}.{request.attempt}"
    # The folder tells this container's init process from every other's.
    init = ["sh", f"{CONTROL}/init.sh", launch.folder]
    image = request.provisioned.image or request.provisioned.root_image
    through_cdi = bool(request.spec.image)
    argv = [
        *engine.command,
        "run",
        "--rm",
        f"--name={name}",
        f"--label={LABEL}={facts.work.label}",
        "--log-driver=none",
        "--http-proxy=false",
        *_sandbox(request, facts, engine),
        *_limits(request, facts, engine),
        *(f"--device={device}" for device in container_devices(request.gpus, through_cdi)),
        *(f"--volume={':'.join(mount)}" for mount in _mounts(request, facts, view)),
        f"--workdir={launch.workdir}",
        *(f"--env={variable}={value}" for variable, value in launch.variables.items()),
        # With no value, the engine takes it from its own environment, off the command line.
        *(f"--env={secret}" for secret in launch.secrets),
        f"--entrypoint={init[0]}",
        *(
            ["--pull=never", "--no-healthcheck", "--image-volume=ignore", image]
            if image
            else ["--rootfs", str(facts.work.host_root)]
        ),
        *init[1:],
        *launch.command,
    ]
    return launch._replace(argv=argv, init=init, remove=remove_command(engine, name))


def remove_command(engine: Engine, name: str) -> list[str]:
    return [*engine.command, "rm", "--force", "--time=0", "--ignore", name]


def ulimits(open_files: int, processes: int) -> list[str]:
    return [f"--ulimit=nofile={open_files}:{open_files}", f"--ulimit=nproc={processes}:{processes}"]


def _sandbox(request: LaunchRequest, facts: NodeFacts, engine: Engine) -> list[str]:
    box = request.spec.sandbox
    network = box.network or "private"
    flags = [
        "--cap-drop=all",
        *(f"--cap-add={name}" for name in box.capabilities or ()),
        "--security-opt=no-new-privileges",
        # Under SELinux the other choice is to relabel the node's /usr.
        "--security-opt=label=disable",
        f"--network={engine.private_network if network == 'private' else network}",
        *identity(request.spec, facts, engine).flags,
    ]
    if box.read_only is not False:
        flags.append("--read-only")
    if request.provisioned.seccomp:
        flags.append(f"--security-opt=seccomp={request.provisioned.seccomp}")
    if engine.rootless and any(gpu.vendor == "amd" for gpu in request.gpus):
        flags.append("--group-add=keep-groups")
    return flags


def _limits(request: LaunchRequest, facts: NodeFacts, engine: Engine) -> list[str]:
    resources, box = request.spec.resources, request.spec.sandbox
    processes = min(box.processes or DEFAULT_PROCESSES, facts.processes)
    has_cgroup = "pids" in engine.controllers
    # The ulimit counts all of a user's processes, so it stays wide where a cgroup counts the job's.
    for_user = min(max(processes, DEFAULT_PROCESSES), facts.processes) if has_cgroup else processes
    flags = ulimits(min(box.open_files or DEFAULT_OPEN_FILES, facts.open_files), for_user)
    flags.append(f"--shm-size={box.shm_size or resources.memory or facts.memory // 2}")
    if box.oom_score is not None:
        flags.append(f"--oom-score-adj={box.oom_score}")
    if has_cgroup:
        flags.append(f"--pids-limit={processes}")
    if resources.cpus and "cpu" in engine.controllers:
        flags.append(f"--cpus={resources.cpus:g}")
    if "memory" in engine.controllers:
        # Swap can be ruled out only beside a limit, so the machine's memory stands in for none.
        memory = resources.memory or facts.memory
        flags += [f"--memory={memory}", f"--memory-swap={memory + (box.swap or 0)}"]
    return flags


def _mounts(request: LaunchRequest, facts: NodeFacts, inside: View) -> list[tuple[str, str, str]]:
    spec, provisioned = request.spec, request.provisioned
    folder = facts.work.attempt(request.job, request.attempt)
    mounts = [
        (str(folder.job), inside.job, "rw"),
        (str(folder.tmp), inside.tmp, "rw"),
        (str(folder.control), CONTROL, "ro"),
    ]
    if spec.cache:
        mounts.append((str(downloads_of(request, facts)), inside.cache, "rw"))
    if provisioned.snapshot and inside.snapshot:
        mounts.append((provisioned.snapshot, inside.snapshot, "ro"))
    mounts += [
        (source, f"{inside.workspace}/{at}", "rw" if writable else "ro")
        for source, at, writable in attachments(request)
    ]
    return mounts + [(path, path, "ro") for path in borrowed(request, facts)]
