"""The driver dies after each commit and each call in turn, and a new one takes over."""

import asyncio
from itertools import count

import pytest

from tests.simulation.world import simulate

ENDINGS = {
    "succeeded": ({"seconds": 1}, 1),
    "failed": ({"seconds": 1, "codes": [3]}, 2),
    "cancelled": ({"seconds": 10_000}, 1),
}


@pytest.mark.parametrize("state", ENDINGS)
def test_a_crash_after_any_step_changes_nothing(state):
    keys, attempts = ENDINGS[state]

    async def scenario(world):
        world.add_node("head")
        await world.start()
        world.crash_after_steps = world.steps + steps
        id = await world.submit(retries=1, secrets=["KEY"], **keys)
        if state == "cancelled":
            await world.running(id)
            await world.cancel(id)
        job = await world.ended(id)
        await asyncio.sleep(0.5)
        crashed.append(world.steps >= world.crash_after_steps)
        world.crash_after_steps = None
        await asyncio.sleep(5)
        await world.promises.at_the_end()
        assert (job.state, len(job.attempts), len(world.processes_of(id))) == (
            state,
            attempts,
            attempts,
        )

    crashed = []
    for steps in count(1):
        assert simulate(scenario).promises.violations == [], steps
        if not crashed[-1]:
            break
    assert steps > 15
