"""The routes that serve the pages and those that were made for them, and the pages' files."""

import re
import subprocess
import zipfile

import httpx

from tests.lab import BIN, ROOT
from tests.managing.asking import SCORED, WHOLE_NODE
from tests.simulation.world import _app, simulated

PAGES = ROOT / "fetchml_ray/pages"
FILES = sorted(file.relative_to(PAGES).as_posix() for file in PAGES.rglob("*.*"))


@simulated()
async def test_the_pages_need_no_token_and_come_with_a_strict_policy(world):
    transport = httpx.ASGITransport(_app())
    async with httpx.AsyncClient(transport=transport, base_url="http://driver") as nobody:
        assert (await nobody.get("/", follow_redirects=True)).url == "http://driver/ui/"
        for name in FILES:
            answer = await nobody.get(f"/ui/{name}")
            assert answer.content == (PAGES / name).read_bytes()
            policy = answer.headers["content-security-policy"]
            assert policy.startswith("default-src 'none'") and "unsafe" not in policy
            assert answer.headers["x-content-type-options"] == "nosniff"
        known = {"If-None-Match": answer.headers["etag"]}
        assert (await nobody.get(f"/ui/{name}", headers=known)).status_code == 304
        assert (await nobody.get("/ui/main.js", headers=known)).status_code == 200
        for name in ("missing.js", "%2e%2e/__init__.py", "views", "%2fetc/passwd"):
            assert (await nobody.get(f"/ui/{name}")).status_code == 404


def test_the_pages_name_no_other_host():
    addresses = {
        address
        for name in FILES
        for address in re.findall(r"\w+://[\w.]+", (PAGES / name).read_text())
    }
    assert addresses == {"http://www.w3.org"}  # The name of SVG's namespace.


def test_the_wheel_has_the_pages(tmp_path):
    subprocess.run([BIN / "uv", "build", "--quiet", "--wheel", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {f"fetchml_ray/pages/{name}" for name in FILES} <= set(archive.namelist())


@simulated("head", "worker")
async def test_the_queue_has_each_jobs_cards_or_place(world):
    gang = await world.submit(seconds=600, nodes=2, resources={"gpus": 1})
    await world.running(gang)
    held = await world.submit(hold=True)
    second, third = await world.submit_many(2, user="user2", **WHOLE_NODE)
    first = await world.submit(priority=1, **WHOLE_NODE)

    found = await world.get("queue")
    ((id, slots),) = [(each["id"], each["slots"]) for each in found["running"]]
    tasks = (await world.job(gang)).attempts[0].tasks
    assert id == gang
    assert {each["node"]: (each["cards"], each["share"]) for each in slots} == {
        task.node: ([task.gpus[0].index], 1) for task in tasks
    }
    places = [(first, 1), (second, 2), (third, 3), (held, None)]
    assert [(each["id"], each["place"]) for each in found["waiting"]] == places

    assert await world.get("queue", user="user2", limit=1) == {
        "running": [],
        "waiting": [{"id": second, "place": 2}],
        "waiting_total": 2,
    }
    assert (await world.get("queue", queue="other"))["waiting_total"] == 0


@simulated()
async def test_a_curve_says_how_many_points_it_stands_for(world):
    job = await world.submit(**SCORED)
    with (await world.running(job)).folder.log.open("a") as log:
        log.writelines(f"score {number}\n" for number in range(2, 11))
    await world.ended(job)
    assert await world.get(f"jobs/{job}/curves", points=2) == {
        "score": {"points": [[5, 5], [10, 10]], "total": 10}
    }


@simulated()
async def test_the_entry_of_a_rerun_can_be_submitted_as_it_is(world):
    parent = await world.submit()
    old = await world.submit(after=[parent], params={"rate": 1.0})
    await world.ended(old)
    entry = await world.get(f"jobs/{old}/rerun", resume=True)
    (id,) = await world.post("jobs", key="again", user="user1", entries=[entry])
    new = await world.job(id)
    assert (new.rerun_of, new.resumed_from, new.parents) == (old, old, [])
    assert repr(new.params) == "{'rate': 1.0}"
