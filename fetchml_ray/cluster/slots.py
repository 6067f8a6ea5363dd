"""Supervisors as the driver handles them: creating, finding, keeping for reuse and killing."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fetchml_ray.cluster.steering import in_ray_units, remove_stray_shims, steering
from fetchml_ray.cluster.supervisor import Supervisor
from fetchml_ray.control.cluster import Grant, SlotRequest, SupervisorLost
from fetchml_ray.model.states import Reason
from fetchml_ray.protocol.launch import Launch, Outcome
from fetchml_ray.system.units import WHOLE

_POLL = 10
_KEPT_FOR = 3
"""Seconds for which a finished supervisor waits for the next trial of its sweep."""


@dataclass
class _Held:
    request: SlotRequest
    actor: Any = None
    grant: Grant | None = None
    expiry: asyncio.TimerHandle | None = None
    """Set while it is idle."""


@dataclass(frozen=True)
class _Handle:
    actor: Any

    async def start(self, launch: Launch, secrets: dict[str, str]) -> None:
        await self._call("start", launch.encode(), secrets)

    async def stop(self, reason: Reason) -> None:
        await self._call("stop", reason.value)

    async def wait(self) -> Outcome:
        while not (outcome := await self._call("wait", _POLL)):
            pass
        return Outcome.decode(outcome)

    async def _call(self, method: str, *args: Any) -> Any:
        while True:
            try:
                return await getattr(self.actor, method).remote(*args)
            except ActorUnavailableError:
                await asyncio.sleep(0.1)
            except RayError as error:
                raise SupervisorLost from error


class Slots:
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._class = ray.remote(Supervisor)
        self._held: dict[str, _Held] = {}
        self._steering: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def create_supervisor(self, request: SlotRequest, deadline: float) -> Grant | None:
        if grant := self._reuse(request):
            return grant
        if not request.slot.cards:
            return await self._create(request, deadline)
        async with self._steering[request.node_id]:
            taken = [
                h.request.slot for h in self._held.values() if h.request.node_id == request.node_id
            ]
            async with steering(request, taken, self._namespace):
                return await self._create(request, deadline)

    async def find_supervisor(self, name: str) -> _Handle | None:
        if (held := self._held.get(name)) and held.actor:
            return _Handle(held.actor)
        try:
            return _Handle(await asyncio.to_thread(ray.get_actor, name, self._namespace))
        except ValueError:
            return None

    async def remove_supervisor(self, name: str, reusable: bool = False) -> None:
        held = self._held.get(name)
        if reusable and held and held.grant and held.request.reuse:
            held.expiry = asyncio.get_running_loop().call_later(_KEPT_FOR, self._kill_idle, name)
        elif handle := await self.find_supervisor(name):
            await asyncio.to_thread(ray.kill, handle.actor)
        if not (held and held.expiry):
            self._held.pop(name, None)

    async def keep_supervisors(self, names: Collection[str]) -> None:
        for name in [name for name, held in self._held.items() if held.expiry]:
            self._kill_idle(name)
        for name in await asyncio.to_thread(ray.util.list_named_actors):
            if name != "driver" and name not in names:
                await self.remove_supervisor(name)
        await asyncio.to_thread(remove_stray_shims, self._namespace)

    def adopt(self, request: SlotRequest) -> None:
        self._held[request.name] = _Held(request)

    def _reuse(self, request: SlotRequest) -> Grant | None:
        """Idle supervisors hold what the scheduler counts as free, so those not reused must go."""
        here = [h for h in self._held.values() if h.expiry and h.request.node_id == request.node_id]
        for held in here:
            if (
                held.expiry
                and held.request.reuse == request.reuse
                and held.request.slot == request.slot
            ):
                held.expiry.cancel()
                held.expiry = None
                return held.grant
        for held in here:
            self._kill_idle(held.request.name)
        return None

    def _kill_idle(self, name: str) -> None:
        held = self._held.pop(name)
        if held.expiry:
            held.expiry.cancel()
        ray.kill(held.actor)

    async def _create(self, request: SlotRequest, deadline: float) -> Grant | None:
        slot = request.slot
        options = self._class.options(
            name=request.name,
            namespace=self._namespace,
            lifetime="detached",
            max_restarts=0,
            max_concurrency=8,
            num_cpus=slot.cpus / WHOLE,
            num_gpus=in_ray_units(slot.share) * len(slot.cards),
            memory=slot.memory or None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(request.node_id, soft=False),
        )
        # A name is taken until Ray has dealt with the death of a supervisor that was withdrawn.
        with suppress(ValueError, RayError):
            held = self._held[request.name] = _Held(request, options.remote(request.title))
            answer = asyncio.ensure_future(_Handle(held.actor)._call("grant"))
            try:
                await asyncio.wait([answer], timeout=deadline)
            finally:
                answer.cancel()
            if answer.done() and not answer.exception():
                pid, ids = answer.result()
                cards = tuple(request.gpu_ids.index(id) for id in ids)
                held.request = request._replace(slot=slot._replace(cards=cards))
                held.grant = Grant(request.name, pid, cards, held.actor._actor_id.hex())
                return held.grant
        return None
