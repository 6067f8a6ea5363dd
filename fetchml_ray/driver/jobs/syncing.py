"""Syncing a running attempt's files at intervals, and telling when that falls behind."""

import random
from collections.abc import Callable

import anyio

from fetchml_ray.driver.data.artifacts import first_few
from fetchml_ray.driver.data.collect import Collector, Synced
from fetchml_ray.driver.pace import Pace
from fetchml_ray.driver.tasks import backoff_s
from fetchml_ray.model.errors import StorageError
from fetchml_ray.model.manifest import Sync, now
from fetchml_ray.model.saves import Save
from fetchml_ray.model.settings import Settings
from fetchml_ray.protocol.cluster import ClusterError
from fetchml_ray.system.text import cell, printable
from fetchml_ray.system.units import format_duration

_SLOW_S = 10
"""A sync lags if it takes longer than both this and `sync_interval`."""
_HELD_TOO_LONG_S = 600


class Syncer:
    def __init__(
        self,
        collector: Callable[[], Collector],
        settings: Callable[[], Settings],
        on_error: Callable[[str, Exception], None],
    ) -> None:
        self._collector, self._settings, self._on_error = collector, settings, on_error
        self._last, self._error = Sync(), ""
        self._began: float | None = None
        self._held_since: dict[str, float] = {}
        self._stored: int | None = None
        self._scope = anyio.CancelScope()
        self._lock = anyio.Lock()
        self._stopped = False
        self.torn: list[Save] = []
        """The saves that the last sync found under way."""

    async def keep_syncing(self, pace: Pace) -> None:
        """Syncs at each interval, and sooner while files are held.

        A job that saves at the same interval would otherwise always be found in mid-save.
        """
        await anyio.sleep(pace.staggered(self._settings().sync_interval))
        misses = 0
        while True:
            await self.sync()
            misses = misses + 1 if self._held_since else 0
            pause = self._settings().sync_interval
            if misses:
                soon = backoff_s(misses, pause * random.Random(misses).uniform(0.5, 1))
                pause = min(pause, soon + (self._last.seconds or 0))
            await anyio.sleep(pause)

    async def sync(self) -> None:
        async with self._lock:
            if self._stopped:
                return
            at, self._began = now(), (began := anyio.current_time())
            try:
                with anyio.CancelScope() as self._scope:
                    least = self._settings().min_free_disk
                    stored, self._stored = self._stored, None
                    if synced := await self._collector().sync(least, stored):
                        self._stored, self.torn = synced.stored, synced.torn
                        took, self._error = round(anyio.current_time() - began, 3), ""
                        self._last = Sync(at=at, seconds=took, held=first_few(synced.held))
                        self._note_held(synced, began)
            except Exception as error:
                self._error = cell(error)
                if not isinstance(error, ClusterError | StorageError):
                    self._on_error("copying its results", error)
            finally:
                self._began = None

    async def stop(self) -> None:
        """Returns once no sync is under way, and none will be."""
        self._stopped = True
        self._scope.cancel()
        async with self._lock:
            pass

    def state(self) -> Sync:
        return self._last.model_copy(update={"problem": self._problem()})

    def _note_held(self, synced: Synced, moment: float) -> None:
        """A checkpoint that is held takes over the wait of one that it replaced before that arrived."""
        replaced = [at for path, at in self._held_since.items() if path not in synced.held]
        since = moment if synced.new_checkpoint else min(replaced, default=moment)
        self._held_since = {path: self._held_since.get(path, since) for path in synced.held}

    def _problem(self) -> str | None:
        moment, interval = anyio.current_time(), self._settings().sync_interval
        if self._error:
            return f"its files could not be synced ({self._error})"
        took = max(self._last.seconds or 0, 0 if self._began is None else moment - self._began)
        if took > max(interval, _SLOW_S):
            return (
                f"its sync cannot keep up: one takes longer than sync_interval "
                f"({format_duration(interval)}), so the head's copy is older than that"
            )
        for path, why in self._last.held.items():
            if moment - self._held_since.get(path, moment) > max(_HELD_TOO_LONG_S, 2 * interval):
                return f"{printable(path)} is not being synced: {why}"
        return None
