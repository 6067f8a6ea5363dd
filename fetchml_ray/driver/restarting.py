"""Deciding when the driver makes way for a new one.

Ray keeps a record of each actor in the process that made it, for as long as that process lives.
Every task has an actor, so only a restart gives that memory back.
"""

from collections.abc import Callable, Sized
from dataclasses import dataclass

import anyio

from fetchml_ray.driver.log import log
from fetchml_ray.driver.provision.provisioner import Provisioner
from fetchml_ray.driver.sessions import Sessions
from fetchml_ray.model.settings import Settings

_CHECK_INTERVAL_S = 2
_AT_THE_LATEST = 1.5
"""Times the setting `restart_driver_after`."""


@dataclass(frozen=True)
class Restarting:
    supervisors: Sized
    """Those that this driver was granted."""
    provisioner: Provisioner
    sessions: Sessions
    settings: Callable[[], Settings]

    async def until_due(self) -> None:
        """A restart cuts off builds, `exec` and `forward`, so it waits a while for those to end."""
        while True:
            await anyio.sleep(_CHECK_INTERVAL_S)
            count, limit = len(self.supervisors), self.settings().restart_driver_after
            is_quiet = not (self.provisioner.jobs or self.sessions.are_in_use())
            if count >= limit * (1 if is_quiet else _AT_THE_LATEST):
                log.info("the driver restarts to free memory, after %d tasks; jobs run on", count)
                return
