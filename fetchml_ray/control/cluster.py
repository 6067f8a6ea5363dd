"""How the driver reaches machines. `fetchml_ray.cluster` implements this on Ray."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar

from fetchml_ray.control.meters import Values
from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.states import Reason
from fetchml_ray.protocol.launch import Launch, Outcome
from fetchml_ray.scheduling.capacity import Demand, Slot

P = ParamSpec("P")
T = TypeVar("T")


class NodeLost(Exception):
    """The cluster has given the node up."""


NODE_FAULTS = (NodeLost, FetchError, OSError)
"""All that a call to a node may raise through no fault of ours."""


class SupervisorLost(Exception):
    """The supervisor is dead for good."""


class Machine(NamedTuple):
    id: str
    cpus: float
    memory: int
    gpus: int
    is_head: bool
    address: str = "127.0.0.1"


class SlotRequest(NamedTuple):
    name: str
    title: str
    node_id: str
    slot: Slot
    gpu_ids: tuple[str, ...]
    """What Ray calls each of the node's cards."""
    reuse: str | None = None
    """Requests that share this may be served by the same supervisor, one after the other."""


class Grant(NamedTuple):
    name: str
    """That of the request, unless an earlier supervisor is reused."""
    pid: int
    cards: tuple[int, ...]
    actor_id: str | None = None


class Supervisor(Protocol):
    """Each call may raise SupervisorLost."""

    async def start(self, launch: Launch, secrets: dict[str, str]) -> None: ...

    async def stop(self, reason: Reason) -> None: ...

    async def wait(self) -> Outcome: ...


class Cluster(Protocol):
    async def machines(self) -> list[Machine]:
        """Those that are alive."""

    async def call(
        self, node_id: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a function of `fetchml_ray.node` there, maybe twice. Raises NodeLost."""

    async def create_supervisor(self, request: SlotRequest, deadline: float) -> Grant | None:
        """None if the slot was not granted in time. The supervisor may exist either way."""

    async def find_supervisor(self, name: str) -> Supervisor | None: ...

    async def remove_supervisor(self, name: str, reusable: bool = False) -> None:
        """`reusable` says that it is alive and that its job is gone."""

    async def keep_supervisors(self, names: Collection[str]) -> None:
        """Removes every other supervisor of this home."""

    def adopt(self, request: SlotRequest) -> None:
        """Tells of a slot that an earlier driver was granted."""

    async def can_grow(self) -> bool: ...

    async def ask_for(self, demands: Sequence[Demand]) -> None:
        """Tells the autoscaler about everything that runs or could."""

    def export(self, values: dict[str, Values], executions: list[float]) -> None:
        """Hands our metrics to the cluster's own monitoring."""

    def describe(self) -> dict[str, Any]: ...
