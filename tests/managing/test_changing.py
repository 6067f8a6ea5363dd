"""`update`, `hold` and `release`, on the simulated cluster."""

import pytest

from fetchml_ray.model.spec.job import MAX_TAGS
from tests.managing.asking import (
    WHOLE_NODE,
    manifest_file,
    refusal,
    restart,
    said,
    sweep_ended,
    update,
)
from tests.simulation.world import simulated

QUEUES = {"default": {"max_running": 1}, "other": {}, "small": {"max_gpus": 1}}


async def ran_for(world, id):
    (attempt,) = (await world.ended(id)).attempts
    return attempt.reason, round((attempt.finished_at - attempt.started_at).total_seconds())


@simulated()
async def test_a_raised_priority_goes_first_also_after_a_restart(world):
    await world.running(await world.submit(seconds=20, **WHOLE_NODE))
    early, late = await world.submit_many(2, **WHOLE_NODE)
    assert await update(world, late[:8], priority=5) == {"changed": [late], "notes": []}
    await restart(world)
    first, second = await world.ended(late, early)
    assert first.finished_at < second.finished_at
    assert (first.priority, first.spec["priority"]) == (5, 5)
    assert await said(world, late, "changed") == ["by user1: priority from 0 to 5"]


@simulated()
async def test_a_running_job_whose_priority_falls_makes_room(world):
    await world.running(low := await world.submit(seconds=40, preemptible=True, **WHOLE_NODE))
    await world.waits_for(waiting := await world.submit(**WHOLE_NODE), "place 1")
    await update(world, low, priority=-1)
    job, _ = await world.ended(low, waiting)
    assert [attempt.reason for attempt in job.attempts] == ["preempted", None]


@pytest.mark.parametrize("moves", ["running", "waiting"])
@simulated(queues=QUEUES)
async def test_a_job_counts_against_the_queue_that_it_moves_to(world, moves):
    await world.running(running := await world.submit(seconds=600))
    ids = {"running": running, "waiting": await world.submit()}
    await update(world, ids[moves], queue="other")
    assert (await world.ended(ids["waiting"])).state == "succeeded"
    assert (await world.job(running)).state == "running"
    assert [job["id"] for job in await world.get("jobs", queue="other")] == [ids[moves]]
    assert await said(world, ids[moves], "changed") == ["by user1: queue from default to other"]


@pytest.mark.parametrize(
    ("timeout", "outcome"), [(10, ("timeout", 10)), ("30s", ("timeout", 30)), (None, (None, 40))]
)
@simulated()
async def test_a_running_job_gets_its_new_time_limit(world, timeout, outcome):
    await world.running(id := await world.submit(seconds=40, timeout=20))
    assert (await update(world, id, timeout=timeout))["notes"] == []
    assert await ran_for(world, id) == outcome


@pytest.mark.parametrize(("later", "words"), [("20m", "changed to 20m"), (None, "lifted")])
@simulated()
async def test_a_change_in_the_grace_period_does_not_rewrite_why_it_was_stopped(
    world, later, words
):
    process = await world.running(id := await world.submit(seconds=600, stubborn=True))
    await update(world, id, timeout=5)
    await world.until(lambda: process.signalled_at)
    (note,) = (await update(world, id, timeout=later))["notes"]
    assert "already passed its old time limit" in note
    (attempt,) = (await world.ended(id)).attempts
    assert attempt.message == f"it passed its timeout of 5s, before that was {words}"


@simulated()
async def test_a_job_that_is_already_prepared_starts_with_its_new_time_limit(world):
    await world.running(await world.submit(seconds=10, **WHOLE_NODE))
    await world.waits_for(id := await world.submit(seconds=40, **WHOLE_NODE), "place 1")
    await update(world, id, timeout=7)
    assert await ran_for(world, id) == ("timeout", 7)


@simulated("head", "worker")
async def test_every_rank_gets_the_new_time_limit(world):
    id = await world.submit(nodes=2, seconds=30, timeout=15)
    await world.until(lambda: len(world.processes_of(id)) == 2)
    await update(world, id, timeout=60)
    assert (await world.ended(id)).state == "succeeded"


@pytest.mark.parametrize("steps", [1, 2])
@simulated()
async def test_a_crash_loses_no_new_time_limit_and_doubles_no_event(world, steps):
    await world.running(id := await world.submit(seconds=40, timeout=20))
    world.crash_after_steps = world.steps + steps
    await update(world, id, timeout=30)
    assert await ran_for(world, id) == ("timeout", 30)
    assert len(await said(world, id, "changed")) == 1


@simulated("head", "worker")
async def test_a_time_limit_reaches_a_node_once_that_answers_again(world):
    await world.running(id := await world.submit(seconds=120, timeout=90, only_nodes=["worker"]))
    worker = world.cluster.nodes["worker"]
    worker.cut = "both"
    (note,) = (await update(world, id, timeout=200))["notes"]
    assert "still has its old time limit" in note
    worker.cut = None
    worker.changed()
    assert (await world.ended(id)).state == "succeeded"


@simulated()
async def test_a_change_that_cannot_be_stored_has_no_effect(world):
    id = await world.submit(hold=True)
    world.ledger_fails = lambda: True
    body = {"ids": [id], "user": "user1", "hold": False}
    assert (await world.send("POST", "update", json=body)).status_code == 503
    world.ledger_fails = lambda: False
    await world.waits_for(id, "held until")
    assert (await said(world, id, "changed"), world.processes_of(id)) == ([], [])


@simulated()
async def test_tags_change_at_any_time_and_reach_the_manifests_file(world):
    await world.running(id := await world.submit(tags=["a", "b"]))
    await update(world, id, tag=["c"], untag=["a"])
    assert (await update(world, id, tag=["c"], untag=["a"]))["changed"] == []
    await world.ended(id)
    await update(world, id, tag=["best"])
    await world.until(lambda: manifest_file(world, id)["tags"] == ["b", "c", "best"], 30)
    assert await said(world, id, "changed") == [
        "by user1: tag c added, tag a removed",
        "by user1: tag best added",
    ]
    await world.promises.at_the_end()


@simulated(queues=QUEUES)
async def test_a_refused_update_says_why_and_changes_no_job(world):
    await world.ended(ended := await world.submit())
    id, large = await world.submit(hold=True), await world.submit(hold=True, **WHOLE_NODE)
    theirs = await world.submit(hold=True, user="user2", tags=list(map(str, range(MAX_TAGS))))
    for other, changes, words in [
        (ended, {"priority": 1}, "only its tags"),
        (theirs, {"priority": 1}, "belongs to user2; add --force"),
        (theirs, {"tag": ["more"], "force": True}, "--untag"),
        (large, {"queue": "small"}, "raise max_gpus"),
        (large, {"queue": "smal"}, "small"),
        (large, {"timeout": 0}, "timeout"),
        (large, {"priority": 10**10}, "priority"),
        ("nothing", {"priority": 1}, "nothing"),
    ]:
        assert words in await refusal(update(world, id, other, **changes))
    assert await said(world, id, "changed") == []
    assert (await update(world, theirs, priority=1, force=True))["changed"] == [theirs]


@simulated()
async def test_a_held_job_waits_through_a_restart_and_keeps_its_place(world):
    held = await world.submit(hold=True, **WHOLE_NODE)
    await restart(world)
    await world.running(await world.submit(seconds=10, **WHOLE_NODE))
    await world.waits_for(held, f"held until `fetchml release {held}`")
    later = await world.submit(**WHOLE_NODE)
    await update(world, held, hold=False)
    first, second = await world.ended(held, later)
    assert first.started_at < second.started_at
    assert await said(world, held, "changed") == ["by user1: released"]


@simulated()
async def test_a_job_held_in_the_queue_lets_others_pass_and_can_be_cancelled(world):
    await world.running(await world.submit(seconds=10, **WHOLE_NODE))
    held, behind = await world.submit_many(2, **WHOLE_NODE)
    await update(world, held, hold=True)
    await world.ended(behind)
    await world.cancel(held)
    assert ((await world.ended(held)).state, world.processes_of(held)) == ("cancelled", [])
    await world.promises.at_the_end()


@simulated()
async def test_a_job_held_as_it_starts_gives_its_slot_back(world):
    id = await world.submit()
    state = world.services.admin.engine.state
    await world.services.admin.engine.until(lambda: id in state.allocations, 60)
    await update(world, id, hold=True)
    await world.waits_for(id, "held until")
    assert (world.processes_of(id), state.allocations) == ([], {})
    await update(world, id, hold=False)
    assert len((await world.ended(id)).attempts) == 1


@simulated()
async def test_a_running_job_is_held_only_once_it_is_queued_again(world):
    await world.running(id := await world.submit(codes=[1, 0], retries=1))
    (note,) = (await update(world, id, hold=True))["notes"]
    assert "runs on" in note
    await world.waits_for(id, "held until")
    assert [process.exit_code for process in world.processes_of(id)] == [1]
    await update(world, id, hold=False)
    assert (await world.ended(id)).state == "succeeded"


@simulated("head", "worker")
async def test_a_held_job_gets_its_files_from_a_lost_node_that_is_back(world):
    await world.running(id := await world.submit(seconds=20, only_nodes=["worker"]))
    await update(world, id, hold=True)
    await world.lose(worker := world.cluster.nodes["worker"])
    await world.waits_for(id, "held until")
    worker.come_back()
    await world.until(lambda: said(world, id, "recovered"), 300)
    await update(world, id, hold=False)
    assert (await world.ended(id)).state == "succeeded"
    assert "started-1" in world.processes_of(id)[-1].found


@simulated()
async def test_a_held_job_stays_held_when_its_parent_ends(world):
    id = await world.submit(after=[await world.submit()], hold=True)
    await world.waits_for(id, "to succeed, and held")
    await world.waits_for(id, "held until")
    assert not world.processes_of(id)


@simulated()
async def test_a_sweep_stands_for_its_trials_also_later_ones(world):
    sweep = {"space": {"x": [1, 2, 3]}, "max_parallel": 1}
    id = await world.upload_and_post("sweeps", sweep=sweep, hold=True)
    (first,) = await world.until(lambda: world.get("jobs", sweep=id))
    await world.waits_for(first["id"], "held until")
    assert (await update(world, id, hold=False, priority=3, tag=["t"]))["changed"] == [id]
    await sweep_ended(world, id)
    trials = await world.get("jobs", sweep=id)
    assert [(t["state"], t["priority"], t["tags"]) for t in trials] == [("succeeded", 3, ["t"])] * 3


@simulated()
async def test_a_sweeps_tags_put_no_trial_over_the_limit(world):
    id = await world.upload_and_post("sweeps", sweep={"space": {"x": [1]}}, hold=True)
    (trial,) = await world.until(lambda: world.get("jobs", sweep=id))
    await update(world, trial["id"], tag=list(map(str, range(MAX_TAGS))))
    assert f"job {trial['id']} would have over" in await refusal(update(world, id, tag=["more"]))


@simulated()
async def test_down_with_force_says_what_stopped_the_job(world):
    """U5: it did not make room for another."""
    await world.running(id := await world.submit(seconds=60))
    assert (await world.post("close", force=True))["queued"] == 1
    told = [event["message"] for event in await world.get(f"jobs/{id}/events")]
    assert "the cluster was shut down" in (await world.job(id)).attempts[0].message
    assert "the cluster is shutting down" in (await said(world, id, "stopping"))[0]
    assert not [text for text in told if "make room" in text]


@simulated()
async def test_a_running_job_has_a_manifest_among_its_files(world):
    """U5: `get` of a running job."""
    await world.running(id := await world.submit(seconds=60))
    assert "manifest.json" in await world.get(f"jobs/{id}/files")
    assert manifest_file(world, id)["state"] == "running"
