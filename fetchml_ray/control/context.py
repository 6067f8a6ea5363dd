"""What the driver's parts share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import read_tree
from fetchml_ray.control.cluster import Cluster
from fetchml_ray.control.meters import Meters
from fetchml_ray.control.turns import Turns
from fetchml_ray.model.errors import Unreachable
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Settings
from fetchml_ray.scheduling.events import Event
from fetchml_ray.scheduling.instructions import Instruction
from fetchml_ray.scheduling.scheduler import Scheduler
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.store.secrets import Secrets

log = logging.getLogger("fetchml")
cached_tree = lru_cache(maxsize=8)(read_tree)

T = TypeVar("T")


class Executor(Protocol):
    def journal(self, instruction: Instruction) -> None:
        """Writes to the ledger what must be committed before the instruction is carried out."""

    def carry_out(self, instruction: Instruction) -> None: ...


@dataclass
class Context:
    home: Home
    ledger: Ledger
    cluster: Cluster
    settings: Settings
    executor: Executor = field(init=False)
    scheduler: Scheduler = field(default_factory=Scheduler)
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    broken: asyncio.Event = field(default_factory=asyncio.Event)
    """Memory and ledger may disagree. Nothing more is decided until the driver has reloaded."""
    meters: Meters = field(default_factory=Meters)
    admitting: Turns = field(default_factory=Turns)
    """Content and jobs are never removed while a submission is being checked against them."""
    uploading: dict[str, tuple[float, set[str]]] = field(default_factory=dict)
    """By tree, what a client has asked about and not yet submitted, and when."""
    trimming: asyncio.Lock = field(default_factory=asyncio.Lock)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def content(self) -> BlobStore:
        return BlobStore(self.home.content)

    @property
    def secrets(self) -> Secrets:
        return Secrets(self.home.secrets)

    def run_folder(self, job: str) -> RunFolder:
        return RunFolder(self.home.runs / job)

    @contextmanager
    def deciding(self) -> Iterator[list[Event]]:
        """Commits the block's edits together with what its events lead to, then acts."""
        if self.broken.is_set():
            raise Unreachable("the driver is reloading its ledger")
        events: list[Event] = []
        instructions = None
        try:
            with self.ledger.transaction():
                yield events
                instructions = []
                instructions += self.scheduler.handle(events)
                for instruction in instructions:
                    self.executor.journal(instruction)
        except BaseException:
            if instructions is not None:
                self.broken.set()
            raise
        for instruction in instructions:
            self.executor.carry_out(instruction)
        self._changed.set()
        self._changed = asyncio.Event()

    def feed(self, *events: Event) -> None:
        with self.deciding() as pending:
            pending += events

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Work that ends when the driver reloads, and makes it reload by failing."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, Unreachable):
                log.error("a step failed, so the driver reloads its ledger", exc_info=error)
            self.broken.set()

    async def until(self, check: Callable[[], T], timeout: float, interval: float = 1) -> T:
        """Checks after each decision, and at the interval, until the answer is true or time is up."""
        end = asyncio.get_running_loop().time() + timeout
        while not (answer := check()) and (left := end - asyncio.get_running_loop().time()) > 0:
            await set_within(self._changed, min(left, interval))
        return answer


async def set_within(event: asyncio.Event, seconds: float) -> bool:
    # Before Python 3.12, wait_for can swallow a cancellation that comes as the event is set.
    waiter = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([waiter], timeout=seconds)
    finally:
        with suppress(RuntimeError):
            waiter.cancel()
    return event.is_set()
