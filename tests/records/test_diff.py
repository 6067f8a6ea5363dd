"""`diff` shows every difference, and says what it cannot compare. On the simulated cluster."""

import pytest

from tests.managing.asking import rerun, update
from tests.simulation.world import simulated

NOT_YET = "not known until it starts"
PACKAGES = {"environment": {"packages": ["six"]}}
OTHER_VALUES = {
    "name": "other",
    "tags": ["a"],
    "environment": {"python": "3.11"},
    "resources": {"cpus": 2},
    "nodes": 1,
    "only_nodes": ["head"],
    "priority": 1,
    "preemptible": True,
    "env": {"A": "1"},
    "secrets": ["KEY"],
    "metrics": {"patterns": {"loss": "loss (.*)"}},
    "tracking": {"tensorboard": True},
    "cache": True,
    "timeout": 60,
    "stall_timeout": 60,
    "retries": 2,
    "resume": {"if_exists": "*.pt", "args": ["{checkpoint}"]},
    "stop": {"signal": "SIGINT"},
    "private": True,
    "sandbox": {"network": "none"},
}


async def diff(world, first, second):
    """Only the sections that have something."""
    found = await world.get(f"jobs/{first}/diff", other=second)
    return {section: rows for section, rows in found.items() if rows}


@simulated()
async def test_each_key_of_the_job_file_is_compared(world):
    plain = await world.submit(hold=True)
    for key in OTHER_VALUES:
        other = await world.submit(hold=True, **{key: OTHER_VALUES[key]})
        settings = (await diff(world, plain, other))["settings"]
        assert {name.partition(".")[0] for name in settings} == {key}


@simulated()
async def test_jobs_that_ran_alike_have_no_difference_until_one_is_changed(world):
    first, second = ids = await world.submit_many(2, timeout=60)
    await world.running(second)
    await world.running(first)
    assert await diff(world, first, second) == {}
    await update(world, second, timeout=90)
    await world.ended(*ids)
    assert await diff(world, first, second) == {"settings": {"timeout": [60, 90]}}


@simulated()
async def test_the_files_of_inputs_are_compared_once_they_are_known(world):
    sources = [await world.submit(files=[name]) for name in ("one", "two")]
    first, second = [await world.submit(inputs=[f"{id}:in"]) for id in sources]
    early = await diff(world, first, second)
    assert (early["unknown"]["input in"], "data" in early) == ([NOT_YET, NOT_YET], False)
    await world.ended(first, second)
    found = await diff(world, first, second)
    assert {"input in/results/one", "input in/results/two"} <= found["data"].keys()
    assert (found["settings"]["inputs.in"], "unknown" in found) == (sources, False)


@simulated()
async def test_the_packages_of_a_job_that_has_not_started_are_not_called_different(world):
    ran = (await world.ended(await world.submit(**PACKAGES))).id
    waiting = await world.submit(hold=True)
    found = await diff(world, ran, waiting)
    assert found["unknown"] == {"packages": [None, NOT_YET], "runtime": [None, NOT_YET]}
    assert "packages" not in found
    await world.cancel(waiting)
    await world.ended(waiting)
    assert (await diff(world, waiting, ran))["unknown"]["packages"] == ["it never started", None]
    # A rerun is bound to the same lock.
    again = await rerun(world, ran, hold=True)
    assert await diff(world, ran, again) == {"unknown": {"runtime": [None, NOT_YET]}}


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ({"params": {"x": 1}}, {"params": {"x": True}}, ["1", "True"]),
        ({"params": {"x": 1}}, {"params": {"x": 1.0}}, ["1", "1.0"]),
        ({"params": {"x": None}}, {}, ["None", None]),
        (
            {"params": {"x": 0.1}, "spelling": {"x": "1e-1"}},
            {"params": {"x": 0.1}},
            ["1e-1", "0.1"],
        ),
    ],
)
@simulated()
async def test_parameters_differ_if_the_script_can_tell(world, first, second, shown):
    ids = [await world.submit(hold=True, **keys) for keys in (first, second)]
    assert (await diff(world, *ids))["params"] == {"x": shown}
