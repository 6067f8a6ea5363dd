"""The driver's life: recover, keep house, and recover again if a commit fails."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable

from fetchml_ray.control.autoscaling import Autoscaling
from fetchml_ray.control.cluster import Cluster
from fetchml_ray.control.configuration import Configuration
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.crew import Crew
from fetchml_ray.control.gauges import current_values
from fetchml_ray.control.housekeeping import trim
from fetchml_ray.control.recovery import recover
from fetchml_ray.control.relaying import Relaying
from fetchml_ray.control.trackers import Trackers
from fetchml_ray.model.errors import Unreachable
from fetchml_ray.model.home import Home
from fetchml_ray.protocol.facts import NodeFacts
from fetchml_ray.scheduling.scheduler import Scheduler
from fetchml_ray.store.ledger import Ledger

_TRIM_EVERY = 3600


class Driver:
    crew: Crew

    def __init__(self, home: Home, cluster: Cluster, ledger: Ledger | None = None) -> None:
        ledger = ledger or Ledger(home.ledger)
        self.context = Context(home, ledger, cluster, Configuration.first_settings(home, ledger))
        self.configuration = Configuration(self.context)
        self.trackers = Trackers(self.context)
        self.relaying = Relaying(self.context, self.trackers)
        self.loaded = False
        self._probed: dict[str, NodeFacts] = {}

    async def start(self) -> None:
        context = self.context
        context.scheduler = Scheduler()
        context.executor = self.crew = crew = Crew(
            context, self._probed, self.trackers, self.relaying
        )
        context.broken.clear()
        self.configuration.apply()
        await recover(context, crew)
        if context.ledger.note("relay port"):
            await self.relaying.open()
        self.loaded = True
        autoscaling = Autoscaling(context)
        context.spawn(_every(1, self._tend))
        context.spawn(_every(2, crew.nodes.refresh))
        context.spawn(_every(2, autoscaling.report))
        context.spawn(_every(2, crew.nodes.check_gpus))
        context.spawn(_every(2, crew.prebuilder.pull_ahead))
        context.spawn(_every(10, crew.nodes.check_awaited_paths))
        context.spawn(self._trim_now_and_then())
        context.spawn(_every(5, crew.finalizer.retry_owed))
        context.spawn(_every(5, self._export))
        context.spawn(_every(30, self.trackers.close_sweeps))

    async def run(self) -> None:
        """Goes on after `start`, until it is cancelled."""
        while True:
            await self.context.broken.wait()
            await self.halt()
            await asyncio.sleep(1)
            try:
                await self.start()
            except (sqlite3.Error, OSError, Unreachable) as error:
                log.warning("the ledger cannot be reloaded yet: %s", error)
                self.context.broken.set()

    async def halt(self) -> None:
        """Stops all of the driver's own work. Jobs run on."""
        self.loaded = False
        self.context.broken.set()
        while tasks := list(self.context.tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _trim_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_EVERY)
            await trim(self.context, self.crew)

    async def _export(self) -> None:
        executions = self.context.meters.unexported
        self.context.cluster.export(current_values(self.context), list(executions))
        executions.clear()

    async def _tend(self) -> None:
        self.configuration.reload()


async def _every(seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await step()
        await asyncio.sleep(seconds)
