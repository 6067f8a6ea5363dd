"""A sweep whose trials cannot succeed, on the simulated cluster."""

import pytest

from tests.simulation.world import simulated


@pytest.mark.parametrize(("code", "words"), [(1, "exit 1"), (0, "never reported 'loss'")])
@simulated()
async def test_a_hopeless_sweep_stops_and_says_why(world, code, words):
    sweep = {"space": {"x": list(range(50))}, "metric": "loss", "mode": "min"}
    sweep |= {"max_parallel": 2, "give_up_after": 2}
    id = await world.post("sweeps", **await world.uploaded(sweep=sweep, codes=[code]))

    async def ended():
        view = await world.get(f"sweeps/{id}")
        return view["state"] != "running" and view

    view = await world.until(ended)
    assert view["state"] == "failed"
    assert words in view["message"]
    assert len(await world.get("jobs", sweep=id)) < 6
