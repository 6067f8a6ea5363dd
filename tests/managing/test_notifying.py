"""Webhooks. The simulated driver really posts, to a server of the test's own on loopback."""

import asyncio
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from fetchml_ray.driver import notifier
from fetchml_ray.driver.notifier import post
from tests.managing.asking import manifest_file, refusal, restart, said, sweep_ended, update
from tests.simulation.world import simulated

PATH = "/hooks/T0PSECRET"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = hook.statuses.pop(0) if len(hook.statuses) > 1 else hook.statuses[0]
        hook.posts.append((self.path, self.headers["Content-Type"], body))
        if status is None:
            hook.closing.wait()
            return
        hook.taken += [body["text"]] * (status == 200)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    """It answers with each of its `statuses`, and the last repeats. With None it hangs."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    async def post_in_real_time(address, text):
        """The simulation's own loop has no sockets."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, post(address, text)).result()

    monkeypatch.setattr(notifier, "post", post_in_real_time)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.statuses, server.posts, server.taken = [200], [], []
        server.address = f"http://127.0.0.1:{server.server_port}{PATH}"
        server.closing = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def files_with_the_address(world):
    files = (each for each in world.folder.rglob("*") if each.is_file())
    return [each for each in files if PATH.encode() in each.read_bytes()]


async def all_posted(world):
    await world.until(lambda: not any(world.home.secrets.iterdir()), 4000, 1)


@simulated()
async def test_each_occasion_that_is_asked_for_is_posted_once(world, hook):
    notify = {"webhook": hook.address, "when": ["started", "failed"]}
    id = await world.submit(name="<!channel> `x`", codes=[3], retries=1, notify=notify)
    await world.ended(id, await world.submit(notify=notify | {"when": "failed"}))
    await all_posted(world)
    started, failed = hook.taken
    assert hook.posts[0] == (PATH, "application/json", {"text": started})
    assert started == f"fetchml: job {id} `(!channel) 'x'` started"
    assert " failed after " in failed
    assert "exited with code 3" in failed
    assert len(await said(world, id, "notified")) == 2


@simulated()
async def test_a_job_that_never_starts_is_posted_too(world, hook):
    notify = {"webhook": hook.address, "when": ["failed", "cancelled"]}
    parent = await world.submit(hold=True, notify=notify)
    child = await world.submit(after=parent, notify=notify)
    await world.cancel(parent)
    await world.ended(parent, child)
    await all_posted(world)
    assert sorted(text.split()[4] for text in hook.taken) == ["cancelled:", "failed:"]


@simulated()
async def test_a_message_is_tried_again_also_by_the_next_driver(world, hook):
    hook.statuses = [500, 429, 503, 200]
    await world.ended(id := await world.submit(notify={"webhook": hook.address}))
    await world.until(lambda: len(hook.posts) == 2)
    await restart(world)
    await all_posted(world)
    assert (len(hook.posts), len(hook.taken), (await world.job(id)).notices) == (4, 1, [])


@simulated()
async def test_a_job_that_is_removed_at_once_is_still_posted(world, hook):
    hook.statuses = [500]
    await world.ended(id := await world.submit(notify=hook.address))
    assert await world.remove(id)
    hook.statuses = [200]
    await world.until(lambda: hook.taken, 30)
    await all_posted(world)
    assert id in hook.taken[0]


@pytest.mark.parametrize(("status", "tries"), [(404, 1), (302, 1), (500, 3)])
@simulated()
async def test_a_failing_webhook_leaves_a_notice_and_its_address_nowhere(
    world, hook, monkeypatch, status, tries
):
    monkeypatch.setattr(notifier, "_TRIES", 3)
    hook.statuses = [status]
    await world.running(id := await world.submit(notify={"webhook": hook.address}))
    assert files_with_the_address(world) == [world.home.secrets / id]
    assert (await world.ended(id)).state == "succeeded"
    await all_posted(world)
    notices = await world.until(lambda: manifest_file(world, id)["notices"], 30)
    assert (notices, len(hook.posts)) == (
        [f"its webhook was not told: it answered {status}"],
        tries,
    )
    assert files_with_the_address(world) == []
    assert PATH not in "".join([*world.log, *world.page])
    await world.promises.at_the_end()


@simulated()
async def test_a_hanging_webhook_holds_up_no_job_and_no_shutdown(world, hook, monkeypatch):
    monkeypatch.setattr(notifier, "post", lambda *_: anyio.sleep_forever())
    notify = {"webhook": hook.address, "when": ["started", "succeeded"]}
    ids = await world.submit_many(6, notify=notify)
    assert (await world.ended(await world.submit(after=ids))).state == "succeeded"
    assert (await world.post("close"))["queued"] == 0
    assert world.now() < 30


@simulated()
async def test_a_job_runs_though_its_address_is_lost(world, hook):
    id = await world.submit(notify={"webhook": hook.address}, hold=True)
    (world.home.secrets / id).unlink()
    await update(world, id, hold=False)
    assert (await world.ended(id)).state == "succeeded"
    assert "no longer stored" in (await world.until(lambda: said(world, id, "error"), 30))[0]


@simulated()
async def test_an_address_may_come_from_a_variable_that_the_job_does_not_get(world, hook):
    submission = await world.uploaded(notify={"webhook": "${HOOK}"})
    assert "HOOK" in await refusal(world.post("jobs", **submission))
    submission["secrets"] = {"HOOK": PATH}
    text = await refusal(world.post("jobs", **submission))
    assert "HOOK is not an address" in text
    text += await refusal(world.submit(notify={"webhook": f"127.0.0.1{PATH}"}))
    text += await refusal(world.submit(notify={"webhook": hook.address, "when": "done"}))
    text += await refusal(world.submit(notify=f"127.0.0.1{PATH}"))
    assert PATH not in text
    submission["secrets"] = {"HOOK": hook.address}
    (id,) = await world.post("jobs", **submission)
    assert not (await world.running(id)).launch.secrets
    await all_posted(world)
    assert len(hook.taken) == 1


@simulated()
async def test_a_sweep_is_posted_once_and_its_trials_are_not(world, hook):
    notify = {"webhook": hook.address, "when": ["started", "succeeded"]}
    id = await world.upload_and_post("sweeps", sweep={"space": {"x": [1, 2]}}, notify=notify)
    await sweep_ended(world, id)
    await all_posted(world)
    assert [text.split()[2::2][:2] for text in hook.taken] == [[id, "started"], [id, "succeeded"]]
    assert files_with_the_address(world) == []


def test_a_server_that_hangs_or_is_down_is_reported_without_its_address(hook, monkeypatch):
    monkeypatch.setattr(notifier, "_TIMEOUT_S", 0.2)
    hook.statuses = [None]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in (hook.address, f"http://127.0.0.1:{unheard.getsockname()[1]}{PATH}"):
            problem, may_pass = asyncio.run(post(address, "text"))
            assert may_pass
            assert problem.startswith("it could not be reached")
            assert "127.0.0.1" not in problem
