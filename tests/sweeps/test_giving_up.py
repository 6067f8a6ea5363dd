"""A sweep whose trials cannot succeed, on the simulated cluster."""

from unittest import mock

import pytest

from fetchml_ray import Refused
from fetchml_ray.driver.jobs.prepare import Preparer
from tests.managing.asking import refusal, restart, sweep_ended
from tests.simulation.world import simulated


@pytest.mark.parametrize(("code", "words"), [(1, "exit 1"), (0, "never reported 'loss'")])
@simulated()
async def test_a_hopeless_sweep_stops_and_says_why(world, code, words):
    sweep = {"space": {"x": list(range(50))}, "metric": "loss", "mode": "min"}
    sweep |= {"max_parallel": 2, "give_up_after": 2}
    id = await world.post("sweeps", **await world.uploaded(sweep=sweep, codes=[code]))
    view = await sweep_ended(world, id)
    assert view["state"] == "failed"
    assert words in view["message"]
    assert len(await world.get("jobs", sweep=id)) < 6


async def given_up(world, trials, **keys):
    """A sweep of one trial at a time, which has given up after two."""
    sweep = {"space": {"x": {"uniform": [0, 1]}}, "trials": trials, "sampler": "random"}
    sweep |= {"max_parallel": 1, "give_up_after": 2, **keys.pop("sweep", {})}
    id = await world.post("sweeps", **await world.uploaded(sweep=sweep, **keys))
    assert (await sweep_ended(world, id))["state"] == "failed"
    return id


@pytest.mark.parametrize(
    ("trials", "asked", "states"),
    [
        (4, {}, ["succeeded"] * 4),
        (2, {}, ["succeeded"] * 2),
        (2, {"trials": 4}, ["failed", "failed", "succeeded", "succeeded"]),
    ],
    ids=["rerun", "rerun of all", "extend"],
)
@simulated()
async def test_it_goes_on_once_the_cause_is_mended(world, trials, asked, states):
    with mock.patch.object(Preparer, "prepare", side_effect=Refused("the token has expired")):
        id = await given_up(world, trials)
    await world.post(f"sweeps/{id}/reopen", **asked)
    await restart(world)
    view = await sweep_ended(world, id)
    assert [t["state"] for t in sorted(view["trials"], key=lambda t: t["trial"])] == states


@simulated()
async def test_it_gives_up_again_only_after_trying_again(world):
    id = await given_up(world, 50, codes=[1])
    await world.post(f"sweeps/{id}/reopen")
    view = await sweep_ended(world, id)
    newest, second, *earlier = await world.get("jobs", sweep=id)
    assert (view["state"], newest["trial"], len(earlier)) == ("failed", 2, 2)
    assert f"Trial 1, job {second['id']}" in view["message"]


@simulated()
async def test_a_rerun_that_would_run_nothing_is_refused(world):
    id = await given_up(world, 2, sweep={"metric": "loss", "mode": "min"})
    assert "no failed trial" in await refusal(world.post(f"sweeps/{id}/reopen"))
