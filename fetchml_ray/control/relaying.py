"""The listener through which running jobs reach MLflow, each with a key of its own."""

import asyncio
import hmac
from functools import partial

from aiohttp import web

from fetchml_ray.control.context import Context
from fetchml_ray.control.trackers import Trackers
from fetchml_ray.protocol.launch_request import Relay
from fetchml_ray.system.ports import listen_again
from fetchml_ray.tracking.relay import Caller, make_relay


class Relaying:
    def __init__(self, context: Context, trackers: Trackers) -> None:
        self._context, self._trackers = context, trackers
        self._opening = asyncio.Lock()
        self._address: tuple[str, int] | None = None
        self._chosen: dict[str, dict[str, str]] = {}

    async def relay_for(self, job: str) -> Relay:
        entry = self._context.ledger.get(job).manifest.tracking.get("mlflow", {})
        return Relay(
            *await self.open(), self._key(job), entry.get("run_id"), entry.get("experiment_id")
        )

    async def open(self) -> tuple[str, int]:
        """It listens where Ray does, which every node can reach, and keeps its port for running jobs."""
        async with self._opening:
            if not self._address:
                ledger, machines = self._context.ledger, await self._context.cluster.machines()
                host = next(machine.address for machine in machines if machine.is_head)
                listener = listen_again(host, ledger.note("relay port"))
                ledger.set_note("relay port", listener.getsockname()[1])
                runner = web.AppRunner(make_relay(self._identify), access_log=None)
                await runner.setup()
                await web.SockSite(runner, listener).start()
                self._address = listener.getsockname()
            return self._address

    def _key(self, job: str) -> str:
        return (
            job
            + hmac.new(self._context.home.token.encode(), job.encode(), "sha256").hexdigest()[:32]
        )

    async def _identify(self, key: str) -> Caller | None:
        context, job = self._context, key[:-32]
        if (
            not key.isascii()
            or not hmac.compare_digest(key, self._key(job))
            or context.ledger.state(job) != "running"
        ):
            return None
        for ended in self._chosen.keys() - context.scheduler.state.allocations.keys():
            del self._chosen[ended]
        manifest = context.ledger.get(job).manifest
        entry = {**self._trackers.mlflow.place(manifest), **manifest.tracking["mlflow"]}
        api = await self._trackers.mlflow.api(entry, context.secrets.get(job))
        chosen = self._chosen.setdefault(job, {})
        return Caller(
            job, len(manifest.attempts), entry.get("run_id"), api, partial(self._note, job), chosen
        )

    def _note(self, job: str, experiment: str) -> None:
        with self._context.ledger.edit(job) as record:
            entry = record.manifest.tracking["mlflow"]
            entry["other_experiments"] = sorted({experiment, *entry.get("other_experiments", ())})
