"""What is known about a node: plain data, from which launches are planned."""

from dataclasses import dataclass, field

from fetchml_ray.protocol.work_folder import WorkFolder


@dataclass(frozen=True)
class Gpu:
    index: int
    vendor: str
    model: str
    ray_id: str
    """What Ray calls it."""
    found_by: str
    uuid: str | None = None
    memory: int | None = None
    devices: tuple[str, ...] = ()
    logical: bool = False
    """A slot with no hardware behind it."""


@dataclass(frozen=True)
class Engine:
    name: str
    """`podman` or `docker`."""
    command: tuple[str, ...]
    version: str
    rootless: bool
    private_network: str
    controllers: frozenset[str]
    """The cgroup controllers that it may use. It ignores the limits of the others."""
    nvidia_cdi: bool = False


@dataclass(frozen=True)
class InImage:
    """An image whose own Python is built on."""

    engine: Engine
    image: str


@dataclass(frozen=True)
class Python:
    executable: str
    version: str
    folders: tuple[str, ...]
    """All that it needs in order to run, outside /usr."""


@dataclass(frozen=True)
class NodeFacts:
    name: str
    hostname: str
    platform: str
    work: WorkFolder
    uid: int
    gid: int
    login: str
    path: str
    library_path: str | None
    python: Python
    base_python: Python
    """The interpreter behind `python`, without its packages. Environments are built on it."""
    memory: int
    open_files: int
    processes: int
    host_files: tuple[str, ...]
    """What a host root borrows from this node."""
    podman: Engine | None = None
    podman_problem: str | None = None
    docker: Engine | None = None
    docker_problem: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    """Those of `python`."""
    gpus: tuple[Gpu, ...] = ()
    gpus_found_by: str = ""

    def engine(self, runtime: str) -> Engine | None:
        return {"podman": self.podman, "docker": self.docker}.get(runtime)

    @property
    def features(self) -> frozenset[str]:
        """What a job may require of a node."""
        if not (engine := self.podman or self.docker):
            return frozenset()
        needs_cdi = any(gpu.vendor == "nvidia" and not gpu.logical for gpu in self.gpus)
        enters = not any(gpu.vendor == "apple" for gpu in self.gpus)
        offered = {
            "container": True,
            "podman": self.podman,
            "docker": self.docker,
            # Only root can take back the files of a docker container's other user.
            "docker-uid": self.docker and self.uid == 0,
            "container-gpu": enters,
            "image-gpu": enters and (engine.nvidia_cdi or not needs_cdi),
        }
        return frozenset(name for name, works in offered.items() if works)
