"""A task's permission to run, which ends by itself on a node that the head cannot reach.

No two clocks are compared. Each answer gives the node's own time, and the next renewal extends the
lease from that. The head counts from when the answer came, which is later. So however long a
renewal is on its way, it cannot last past the moment for which the head waits.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio

from fetchml_ray.driver.tasks import Task, Tasks, deadline
from fetchml_ray.model.errors import TryAgain
from fetchml_ray.protocol.cluster import Cluster, ClusterError, SupervisorLost

_RETRY_S, _LONGEST_INTERVAL_S = 5, 30
_CALL_TIMEOUT_S = 10
_KILL_S = 10
"""For a job to be gone after its grace period."""
_CLOCK_DRIFT = 1.01


class Lease:
    def __init__(
        self, cluster: Cluster, supervisor: str, folder: str, seconds: float, grace: float
    ) -> None:
        """With 0 seconds the task has no lease, and nothing is waited for."""
        self._cluster, self._supervisor, self._folder = cluster, supervisor, folder
        self._seconds, self._grace = seconds, grace
        self._interval = _interval_for(seconds)
        self._renewing: Task[None] | None = None
        self._node_time: float | None = None
        self._heard_at = anyio.current_time()  # An earlier driver may have renewed it until now.

    def until_stopped_s(self) -> float:
        """How long from now the task may still run, if nothing more is heard of it."""
        if not self._seconds:
            return 0
        span = (self._length() + self._grace) * _CLOCK_DRIFT + _KILL_S
        return self._heard_at + span - anyio.current_time()

    async def first_end(self) -> float | None:
        """The end of the lease that a launch is to carry."""
        if self._seconds:
            await self._renew()
        return self._end()

    def keep(
        self, tasks: Tasks, setting: Callable[[], float], store: Callable[[float], None]
    ) -> None:
        """Renews it until `let_go`. A longer `setting` is stored before it is granted."""
        if self._seconds:
            self._renewing = tasks.spawn(partial(self._keep_renewing, setting, store))

    def let_go(self) -> None:
        if self._renewing:
            self._renewing.cancel()

    async def _keep_renewing(
        self, setting: Callable[[], float], store: Callable[[float], None]
    ) -> None:
        # After a restart, all tasks would otherwise keep in step.
        pause = self._interval * zlib.crc32(self._supervisor.encode()) / 2**32
        while True:
            with suppress(TryAgain):
                if (seconds := setting()) > self._seconds:
                    store(seconds)
                    self._seconds = seconds
            was_known, last = self._node_time is not None, self._heard_at
            try:
                await self._renew()
            except SupervisorLost:
                return
            except ClusterError:
                await anyio.sleep(min(self._interval, _RETRY_S))
                continue
            # After a gap the renewal counted from an old time, so another follows at once.
            if was_known and self._heard_at - last < 2 * self._interval:
                await anyio.sleep(pause)
                pause = self._interval

    async def _renew(self) -> None:
        with deadline("renewing its lease", _CALL_TIMEOUT_S):
            answer = await self._cluster.renew_lease(self._supervisor, self._folder, self._end())
        self._node_time, self._heard_at = answer, anyio.current_time()

    def _end(self) -> float | None:
        return None if self._node_time is None else self._node_time + self._length()

    def _length(self) -> float:
        """When a cut begins, the time that the lease counts from is up to two intervals old."""
        return self._seconds + 2 * _interval_for(self._seconds)


def _interval_for(seconds: float) -> float:
    """The time between renewals: a twentieth of a long lease, and up to a tenth of a short one."""
    return min(seconds / 10, max(_RETRY_S, seconds / 20), _LONGEST_INTERVAL_S)
