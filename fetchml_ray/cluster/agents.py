"""Running plain functions on other nodes.

A task would cost a new Python process whenever no worker is idle, so each node gets one actor
that holds no resources. It is retired when idle, so that the autoscaler can remove the node.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fetchml_ray.cluster.loopback import restore_home
from fetchml_ray.control.cluster import NodeLost
from fetchml_ray.model.errors import FetchError

_IDLE = 60
_TRIES = 60


class Agent:
    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[bool, Any]:
        """An error is returned, since Ray would wrap one that is raised in a class of its own."""
        restore_home()
        try:
            return True, function(*args, **kwargs)
        except (FetchError, OSError) as error:
            return False, error
        except Exception as error:
            return False, FetchError(repr(error))


@dataclass
class _Post:
    actor: Any
    calls: int = 0
    used_at: float = 0


class Agents:
    def __init__(self, is_alive: Callable[[str], Awaitable[bool]]) -> None:
        self._is_alive = is_alive
        self._class = ray.remote(Agent)
        self._posts: dict[str, _Post] = {}

    async def call(self, node_id: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        for _ in range(_TRIES):
            post = self._post(node_id)
            post.calls += 1
            try:
                worked, answer = await post.actor.run.remote(function, args, kwargs)
            except RayError as error:
                problem = str(error).strip().splitlines()[-1]
                if self._posts.get(node_id) is post:
                    ray.kill(self._posts.pop(node_id).actor)
            else:
                if worked:
                    return answer
                raise answer
            finally:
                post.calls, post.used_at = post.calls - 1, time.monotonic()
            if not await self._is_alive(node_id):
                raise NodeLost(node_id)
            await asyncio.sleep(0.5)
        raise FetchError(f"{problem} Is fetchml_ray installed in the Python that runs Ray there?")

    def retire_idle(self) -> None:
        for node_id, post in list(self._posts.items()):
            if not post.calls and time.monotonic() - post.used_at > _IDLE:
                ray.kill(self._posts.pop(node_id).actor)

    def _post(self, node_id: str) -> _Post:
        if node_id not in self._posts:
            pinned = NodeAffinitySchedulingStrategy(node_id, soft=False)
            options = self._class.options(
                num_cpus=0, max_concurrency=64, scheduling_strategy=pinned
            )
            self._posts[node_id] = _Post(options.remote())
        return self._posts[node_id]
