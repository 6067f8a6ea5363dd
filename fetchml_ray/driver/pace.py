"""How often the driver looks at each running task. The more there are, the less often."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import anyio

_TASKS_AT_FULL_PACE = 250
_LONGEST_INTERVAL_S = 10


@dataclass(frozen=True)
class Pace:
    tasks: Callable[[], int]
    """How many run on the whole cluster."""

    @property
    def is_slowed(self) -> bool:
        return self.tasks() > _TASKS_AT_FULL_PACE

    def stretched(self, interval_s: float) -> float:
        """The interval, made longer so that all tasks together cost no more than a few hundred."""
        factor = max(1, self.tasks() / _TASKS_AT_FULL_PACE)
        return min(interval_s * factor, _LONGEST_INTERVAL_S)

    def staggered(self, interval_s: float) -> float:
        """The first pause of a regular step. After a restart, all tasks would otherwise keep in step."""
        return random.uniform(0, interval_s) if self.is_slowed else interval_s


async def let_others_run() -> None:
    """For work in many pieces. A request needs dozens of turns of the loop, and `sleep(0)` gives one."""
    await anyio.sleep(0.005)
