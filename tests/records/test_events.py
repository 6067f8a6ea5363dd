"""What happened to a job and why, and the driver's log."""

import json

from fetchml_ray.store import job_writer
from tests.simulation.world import simulated


@simulated("head", "worker")
async def test_events_tell_each_step_with_its_reason_and_node(world):
    await world.post("drain", node="head")
    await world.running(id := await world.submit(seconds=30, codes=[0, 3, 0], retries=1))
    await world.post("drain", undo=True)
    world.cluster.lose(world.cluster.nodes["worker"])
    await world.ended(id)
    events = await world.get(f"jobs/{id}/events")
    attempt = ["preparing", "placed", "started", "ended"]
    lost = [*attempt[:-1], "unreachable", "ended"]
    kinds = ["submitted", *lost, "requeued", *attempt, "requeued", *attempt, "succeeded"]
    assert [event["kind"] for event in events] == kinds
    assert [event["at"] for event in events] == sorted(event["at"] for event in events)
    first, second, third = [event for event in events if event["kind"] == "ended"]
    assert (first["node"], second["node"], third["attempt"]) == ("worker", "head", 3)
    assert "lost" in first["message"]
    assert "code 3" in second["message"]


@simulated()
async def test_the_last_event_of_a_waiting_job_is_what_it_waits_for(world):
    await world.running(await world.submit(seconds=60, resources={"gpus": 2}))
    await world.waits_for(id := await world.submit(resources={"gpus": 1}), "1 GPU")
    assert (await world.events(id))[-1] == "now"
    await world.cancel(id)
    await world.ended(id)
    asked, ended = (await world.get(f"jobs/{id}/events"))[-2:]
    assert (asked["message"], ended["kind"]) == ("user1 asked to cancel it", "cancelled")


@simulated()
async def test_a_job_with_too_many_events_says_how_many_were_not_kept(world, monkeypatch):
    monkeypatch.setattr(job_writer, "_FIRST_EVENTS_KEPT", 3)
    monkeypatch.setattr(job_writer, "_LAST_EVENTS_KEPT", 4)
    job = await world.ended(await world.submit(seconds=1, codes=[1], retries=2))
    events = await world.get(f"jobs/{job.id}/events")
    assert (len(events), events[-1]["kind"]) == (9, "failed")
    assert events[4]["message"] == "8 events here were not kept"


def test_the_command_the_api_and_the_drivers_log_agree(lab):
    job = lab.submit("exit 3")
    node = job.wait(60).attempts[0].node
    listed = json.loads(lab.cli("events", job.id[:8], "--json").stdout)
    assert [event["kind"] for event in listed] == [event.kind for event in job.events()]
    assert "code 3" in lab.cli("events", job.id).stdout
    assert f"job={job.id} node={node} started" in (lab.home.path / "driver.log").read_text()
    assert "no job" in lab.cli("events", "ffffffffffff", code=2).stderr
