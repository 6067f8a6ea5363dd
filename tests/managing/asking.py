"""Requests that the tests of this folder share."""

import json

import pytest

from tests.simulation.world import Failed

WHOLE_NODE = {"resources": {"gpus": 2}}
SCORED = {"metrics": {"patterns": {"score": r"score (\S+)"}}}


async def update(world, *ids, user="user1", **changes):
    return await world.post("update", ids=ids, user=user, **changes)


async def refusal(request):
    """The text of an answer that blames the request, and not the driver."""
    with pytest.raises(Failed) as caught:
        await request
    assert 400 <= caught.value.status < 500, caught.value
    return str(caught.value)


async def said(world, id, kind):
    events = await world.get(f"jobs/{id}/events")
    return [event["message"] for event in events if event["kind"] == kind]


async def restart(world):
    world.crash()
    await world.start()


async def rerun(world, id, resume=False, **keys):
    """As `Client.prepare_rerun` asks for it."""
    old, submission = await world.job(id), await world.uploaded()
    submission["entries"][0] |= {
        "spec": old.spec | {"after": [], "after_any": []} | keys,
        "rerun_of": id,
        "resume": resume,
        "keeps_parents": not keys.keys() & {"after", "after_any"},
    }
    (new,) = await world.post("jobs", **submission)
    return new


async def sweep_ended(world, id):
    async def view():
        found = await world.get(f"sweeps/{id}")
        return found["state"] != "running" and found

    return await world.until(view)


def manifest_file(world, id):
    return json.loads((world.home.runs / id / "manifest.json").read_text())
