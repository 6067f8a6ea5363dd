"""Failed writes, damaged rows and a missing ledger."""

import asyncio
import json

import pytest

from fetchml_ray import Refused
from tests.simulation.world import simulated


async def send(world, path, body):
    return await world.send("POST", path, content=json.dumps(body))


@simulated()
async def test_while_it_recovers_a_request_is_refused_as_try_again(world):
    running = await world.submit(seconds=10_000, retries=100)
    process, submission = await world.running(running), await world.uploaded()
    world.ledger_fails = lambda: True
    for _ in range(10):
        for path, body in (("cancel", {"ids": [running], "user": "user1"}), ("jobs", submission)):
            answer = await send(world, path, body)
            assert answer.status_code == 503
            assert "try again" in answer.json()["error"]
        assert "failed write" in (await world.get("status"))["problems"][0]
        await asyncio.sleep(1)
    assert [job["id"] for job in await world.get("jobs")] == [running]
    assert process.alive
    world.ledger_fails = lambda: False
    await world.cancel(running)
    job = await world.ended(running)
    assert (job.state, len(job.attempts)) == ("cancelled", 1)
    assert (await world.ended(*await world.post("jobs", **submission))).state == "succeeded"


@simulated()
async def test_a_cancelled_job_never_starts_again_however_often_the_driver_recovers(world):
    await world.running(id := await world.submit(seconds=0.5, codes=[1], retries=100))
    world.ledger_fails = lambda: world.chance.random() < 0.3
    await asyncio.sleep(30)
    await world.cancel(id)
    started = len(world.processes_of(id))
    assert (await world.ended(id)).state == "cancelled"
    assert len(world.processes_of(id)) <= started + 1
    assert world.recoveries > 3


@pytest.mark.parametrize("damage", ["{", '{"manifest": 1}', b"\xff\x00"])
@simulated()
async def test_a_damaged_row_is_named_and_set_aside(world, damage):
    done = (await world.ended(await world.submit())).id
    await world.post("drain")
    waiting, fine = await world.submit(code="only here"), await world.submit()
    await world.stop()
    for id in (done, waiting):
        world.write_row(id, damage)
    await world.start()
    await world.post("drain", undo=True)
    assert (await world.ended(fine)).state == "succeeded"
    assert "from its run folder" in (await world.job(done)).notices[0]
    states = {job["id"]: (job["state"], job["reason"]) for job in await world.get("jobs")}
    assert states[done] == ("succeeded", None)
    assert states[waiting] == ("failed", "internal_error")
    problems = " ".join((await world.get("status"))["problems"])
    assert done in problems
    assert waiting in problems
    world.promises.forget(done, waiting)
    await world.post("remove", ids=[done, waiting], user="user1")
    assert (await world.get("status"))["problems"] == []


@simulated()
async def test_the_code_that_a_damaged_row_names_is_kept(world):
    await world.post("drain")
    id = await world.submit(code="only here")
    await world.stop()
    world.write_row(id, json.dumps(world.promises.record(id))[:-1])
    await world.start()
    assert (await world.post("gc"))["content"] == 0
    world.promises.forget(id)
    await world.post("remove", ids=[id], user="user1")
    assert (await world.post("gc"))["content"] > 0


@pytest.mark.parametrize("loss", ["emptied", "removed", "overwritten"])
@simulated()
async def test_a_lost_ledger_is_noticed_and_nothing_is_freed(world, loss):
    await world.ended(await world.submit())
    await world.stop()
    world.promises.close()
    kept = sorted(world.home.content.rglob("*")), sorted(world.home.runs.rglob("*"))
    for file in world.home.path.glob("ledger.sqlite*"):
        file.unlink()
    if loss != "removed":
        world.home.ledger.write_bytes(b"" if loss == "emptied" else b"no database" * 100)
    for _ in range(2):
        with pytest.raises(Refused, match=r"the ledger .* (is missing or empty|cannot be opened)"):
            await world.start()
    assert (sorted(world.home.content.rglob("*")), sorted(world.home.runs.rglob("*"))) == kept
