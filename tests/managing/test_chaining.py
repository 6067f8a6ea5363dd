"""`inputs`, `after_any`, and reruns and sweeps that are tied to earlier ones."""

import re
from pathlib import Path

import pytest

from tests.managing.asking import (
    SCORED,
    manifest_file,
    refusal,
    rerun,
    restart,
    sweep_ended,
    update,
)
from tests.simulation.world import simulated


def mounted(world, job, at=0):
    """The files of one of its inputs, in the folder that its launch mounts."""
    process, id = world.processes_of(job.id)[-1], job.inputs[at].id
    folder = process.node.facts.work.cached(f"snapshot-{id}")
    (mount,) = [word for word in process.launch.argv if str(folder) in word]
    assert re.search(rf"/{job.inputs[at].at}[:,](ro|readonly)\b", mount), mount
    return {str(Path(*each.parts[-2:])) for each in folder.rglob("*") if each.is_file()}


@simulated()
async def test_a_job_waits_for_its_inputs_and_records_them(world):
    first = await world.submit(seconds=20, files=["first.pt"])
    second = await world.submit(beside=True)
    id = await world.submit(inputs=[f"{first[:8]}:a", {"job": second, "at": "data/b"}])
    await world.ended(second)
    await restart(world)
    await world.waits_for(id, f"waiting for job {first} to succeed")
    job = await world.ended(id)
    assert job.spec["inputs"] == [{"job": first, "at": "a"}, {"job": second, "at": "data/b"}]
    assert [(each.job, each.files) for each in job.inputs] == [(first, 3), (second, 2)]
    assert mounted(world, job) >= {"results/first.pt", "results/finished-1"}
    assert mounted(world, job, 1) >= {"workspace/finished-1"}
    assert manifest_file(world, id)["inputs"][0]["id"] == job.inputs[0].id


@simulated()
async def test_a_rerun_reads_the_same_inputs_after_their_job_is_removed(world):
    await world.ended(source := await world.submit())
    id = await world.submit(inputs=f"{source}:a", hold=True)
    request = world.post("remove", ids=[source], user="user1")
    assert f"still needed by job {id}" in await refusal(request)
    await update(world, id, hold=False)
    old = await world.ended(id)
    assert await world.remove(source)
    await world.post("gc", max_cache_size=0)
    new = await world.ended(await rerun(world, id))
    assert (new.state, new.inputs) == ("succeeded", old.inputs)
    assert "results/finished-1" in mounted(world, new)
    assert source in await refusal(world.submit(inputs=f"{source}:a"))


@pytest.mark.parametrize("steps", range(1, 8))
@simulated("head", "worker")
async def test_a_crash_while_inputs_are_frozen_loses_none(world, steps):
    await world.ended(*(sources := await world.submit_many(2, seconds=1)))
    inputs = [f"{source}:{source}" for source in sources]
    id = await world.submit(inputs=inputs, hold=True, nodes=2, seconds=1)
    world.crash_after_steps = world.steps + steps
    await update(world, id, hold=False)
    job = await world.ended(id)
    assert (job.state, [each.files for each in job.inputs]) == ("succeeded", [2, 2])


@simulated()
async def test_an_input_that_failed_is_read_only_with_after_any(world):
    source = await world.submit(codes=[1])
    strict = await world.submit(inputs=f"{source}:a")
    lenient = await world.submit(inputs=f"{source}:a", after_any=source[:8])
    failed, job = await world.ended(strict, lenient)
    assert (failed.reason, job.state) == ("dependency_failed", "succeeded")
    assert "results/finished-1" in mounted(world, job)


@simulated()
async def test_an_input_that_was_tampered_with_fails_the_job(world):
    await world.ended(source := await world.submit())
    (file := world.home.runs / source / "results/finished-1").chmod(0o600)
    file.write_text("exit 9\n")
    job = await world.ended(await world.submit(inputs=f"{source}:a"))
    assert job.state == "failed"
    assert f"results/finished-1 of job {source} is no longer" in job.message


@simulated()
async def test_a_sweep_as_an_input_is_its_best_trial(world):
    sweep = {"space": {"x": [1, 7, 3]}, "metric": "score", "mode": "max"}
    id = await world.upload_and_post("sweeps", sweep=sweep, **SCORED)
    job = await world.ended(await world.submit(inputs=f"{id}:a"))
    best = (await world.get(f"sweeps/{id}"))["best"]
    direct = await world.ended(await world.submit(inputs=f"{best}:a"))
    assert job.inputs[0].id == direct.inputs[0].id


@simulated()
async def test_bad_inputs_are_refused_with_the_cause(world):
    id = await world.submit(hold=True)
    for inputs, words in [
        (id, "ID:PATH"),
        ("nothing:a", "nothing"),
        (f"{id}:../a", "at"),
        ([f"{id}:a", f"{id}:a/b"], "inside another"),
    ]:
        assert words in await refusal(world.submit(inputs=inputs))
    assert len(await world.get("jobs")) == 1


@simulated()
async def test_after_any_waits_for_every_end_whatever_it_is(world):
    bad, cancelled = await world.submit(codes=[1]), await world.submit(hold=True)
    id, both = await world.submit_many(2, after_any=[bad, cancelled])
    strict = await world.submit(after=[bad], after_any=[bad])
    assert (await world.ended(strict)).reason == "dependency_failed"
    await restart(world)
    await world.waits_for(id, f"waiting for job {cancelled} to end")
    await world.cancel(cancelled)
    late = await world.submit(after_any=[bad])
    assert {job.state for job in await world.ended(id, both, late)} == {"succeeded"}


@pytest.mark.parametrize("tie", ["after", "inputs"])
@simulated()
async def test_a_rerun_waits_for_the_rerun_of_a_parent_that_failed(world, tie):
    """U1."""
    parent = await world.submit(codes=[1])
    await world.ended(id := await world.submit(**{tie: parent + ":a" * (tie == "inputs")}))
    assert f"first run `fetchml rerun {parent}`" in await refusal(rerun(world, id))
    await world.ended(failed_again := await rerun(world, parent))
    mended = await rerun(world, failed_again, command=(await world.job(id)).command)
    await world.waits_for(again := await rerun(world, id), mended)
    job = await world.ended(again)
    assert (job.state, job.spec["after"]) == ("succeeded", [mended])
    assert [each.job for each in job.inputs] == [mended] * (tie == "inputs")
    assert (await world.ended(await rerun(world, id, after=[], inputs=[]))).state == "succeeded"


@simulated()
async def test_a_rerun_waits_for_a_parent_that_still_waits(world):
    """U1."""
    parents = await world.submit_many(2, hold=True)
    await world.cancel(id := await world.submit(after=parents[:1], after_any=parents[1:]))
    await world.ended(id)
    await world.waits_for(again := await rerun(world, id), ", ".join(parents))
    assert not world.processes_of(again)


@simulated()
async def test_a_rerun_does_not_forget_a_failed_parent_that_was_removed(world):
    """U1."""
    good, bad = await world.submit(seconds=1), await world.submit(codes=[1])
    await world.ended(id := await world.submit(after=[good, bad]))
    assert await world.remove(good)
    await world.ended(mended := await rerun(world, bad, command=(await world.job(id)).command))
    assert await world.remove(bad)
    await world.ended(again := await rerun(world, id))
    assert (await world.job(again)).spec["after"] == [mended]
    assert await world.remove(mended)
    assert "after=[]" in await refusal(rerun(world, id))


@pytest.mark.parametrize("steps", range(6))
@simulated()
async def test_an_empty_snapshot_of_a_job_points_to_inputs(world, steps):
    """U2, wherever the driver crashes."""
    await world.ended(source := await world.submit(beside=True, seconds=1))
    id = await world.submit(snapshot=f"job:{source}", hold=True, seconds=1)
    world.crash_after_steps = world.steps + steps
    await update(world, id, hold=False)
    (notice,) = (await world.ended(id)).notices
    assert f"--input {source}:PATH" in notice


@simulated()
async def test_resuming_without_a_resume_block_says_that_no_argument_was_added(world):
    """U3."""
    await world.ended(id := await world.submit())
    (notice,) = (await world.job(await rerun(world, id, resume=True))).notices
    assert "no argument was added" in notice
    assert "`if_exists` and `args`" in notice
    assert (await world.job(await rerun(world, id))).notices == []


@pytest.mark.parametrize(
    ("keys", "code", "count"),
    [
        ({"command": ["./train.py"]}, "#!/bin/sh\n#SBATCH --gpus=1\n", 1),
        ({"shell": "./train.py 1", "command": None}, "#SBATCH --gpus=1\n", 1),
        ({"command": ["./train.py"]}, "#!/bin/sh\necho '#SBATCH'\n", 0),
    ],
)
@simulated()
async def test_a_batch_script_that_is_run_plainly_points_to_sbatch(world, keys, code, count):
    """U4."""
    job = await world.job(await world.submit(code=code, hold=True, **keys))
    assert sum("`fetchml sbatch`" in notice for notice in job.notices) == count


@simulated()
async def test_a_sweep_started_again_says_what_differs(world):
    """B4."""
    sweep = {"space": {"x": [1, 2, 3]}, "metric": "score", "mode": "max", "key": "k", "trials": 2}

    async def start(sweep=sweep, **keys):
        id = await world.upload_and_post("sweeps", sweep=sweep, **SCORED, **keys)
        return id, [text for text in (await world.get(f"sweeps/{id}"))["notices"] if "key" in text]

    await world.ended(other := await world.submit(seconds=1))
    id, notices = await start()
    assert notices == []
    await sweep_ended(world, id)
    for keys, words in [
        ({"params": {"epochs": 3}}, "params"),
        ({"sweep": sweep | {"trials": 3}}, "trials"),
        ({"sweep": sweep | {"early_stopping": "asha"}}, "early_stopping"),
        ({"code": "print(2)"}, "code (train.py)"),
        ({"inputs": f"{other}:a"}, "inputs"),
        ({"snapshot": f"job:{other}"}, "snapshot"),
    ]:
        same, (notice,) = await start(**keys)
        assert same == id
        assert f"these differ: {words}." in notice
        assert "new key" in notice
        assert f"fetchml extend {id}" in notice
    assert await start() == (id, [])
    assert len(await world.get("jobs", sweep=id)) == 2
    assert "choose a new key" in await refusal(start(sweep | {"mode": "min"}))
