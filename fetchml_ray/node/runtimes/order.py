"""What the driver asks a node to run, before anything about the node is filled in."""

from dataclasses import dataclass

from fetchml_ray.model.spec import JobSpec
from fetchml_ray.node.facts import Gpu


@dataclass(frozen=True)
class Order:
    job: str
    attempt: int
    user: str
    spec: JobSpec
    runtime: str
    max_log_size: int
    gpus: tuple[Gpu, ...] = ()
    image: str | None = None
    environment: str | None = None
    """The key of a cached environment."""
    checkpoint: str | None = None
    """To resume from, as a path among the job's outputs."""
