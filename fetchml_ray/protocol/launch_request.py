"""What the driver asks a node to run, before anything about the node is filled in."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.protocol.facts import Gpu


class Relay(NamedTuple):
    """Where the driver passes the job's MLflow requests on."""

    host: str
    port: int
    key: str
    run_id: str | None
    experiment_id: str | None


@dataclass
class Provisioned:
    """What was made ready for the job on its node. Paths are the node's."""

    image: str | None = None
    """The job's own, or the warm one derived from it."""
    root_image: str | None = None
    environment: str | None = None
    interpreter: tuple[str, ...] = ()
    """The folders of the Python that the environment is built on."""
    conda: bool = False
    projects: str | None = None
    snapshot: str | None = None
    snapshot_id: str | None = None
    seccomp: str | None = None
    relay: Relay | None = None
    address: str = "127.0.0.1"
    """The node's own, for a job that serves."""
    checkpoint: str | None = None
    """To resume from, as a path among the job's outputs."""


@dataclass(frozen=True)
class LaunchRequest:
    job: str
    attempt: int
    user: str
    spec: JobSpec
    runtime: str
    max_log_size: int
    gpus: tuple[Gpu, ...] = ()
    provisioned: Provisioned = field(default_factory=Provisioned)
    name: str = "job"
