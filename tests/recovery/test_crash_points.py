"""The driver is stopped after each commit and each call to the cluster, and a new one takes over.

Ledger, run folders, keepers and jobs are real. Supervisors live in this process, in place of Ray,
so that every step can be reached in turn.
"""

import asyncio
import json
import os
import sqlite3
from itertools import count

import pytest

from fetchml_ray.content.tree import Tree
from fetchml_ray.control import admission, commands
from fetchml_ray.control.cluster import Grant, Machine
from fetchml_ray.control.driver import Driver
from fetchml_ray.model.errors import Unreachable
from fetchml_ray.model.home import Home
from fetchml_ray.protocol.submission import Submission
from fetchml_ray.runner.supervision import Supervision
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.system.units import GB
from tests.lab import processes_of


class Fuse:
    """Lets so many steps through. After that nothing that the driver does has any effect."""

    def __init__(self, steps):
        self.left = steps

    @property
    def blown(self):
        return self.left <= 0

    async def step(self, work):
        if not self.blown:
            answer = await work()
            self.left -= 1
        if self.blown:
            await asyncio.Event().wait()
        return answer


class FusedLedger(Ledger):
    def __init__(self, path, fuse):
        self.fuse = fuse
        super().__init__(path)

    def transaction(self):
        if not self._db.in_transaction:
            self.changes = self._db.total_changes
        return super().transaction()

    def _commit(self):
        if self._db.total_changes != self.changes:
            if self.fuse.blown:
                raise sqlite3.OperationalError("disk I/O error")
            self.fuse.left -= 1
        super()._commit()


class LocalSupervisor:
    def __init__(self, supervision, fuse):
        self.supervision, self.fuse = supervision, fuse

    async def start(self, launch, secrets):
        await self.fuse.step(lambda: asyncio.to_thread(self.supervision.start, launch, secrets))

    async def stop(self, reason):
        await self.fuse.step(lambda: asyncio.to_thread(self.supervision.stop, reason))

    async def wait(self):
        while not (outcome := self.supervision.wait(0)):
            await asyncio.sleep(0.005)
        return outcome


class LocalCluster:
    def __init__(self, supervisors, fuse):
        self.supervisors, self.fuse = supervisors, fuse

    async def machines(self):
        return [Machine("head", 1, GB, 0, True)]

    async def call(self, node_id, function, /, *args, **kwargs):
        return await self.fuse.step(lambda: asyncio.to_thread(function, *args, **kwargs))

    async def create_supervisor(self, request, deadline):
        async def create():
            assert request.name not in self.supervisors
            self.supervisors[request.name] = Supervision()
            return Grant(request.name, os.getpid(), ())

        return await self.fuse.step(create)

    async def find_supervisor(self, name):
        return (
            LocalSupervisor(self.supervisors[name], self.fuse) if name in self.supervisors else None
        )

    async def remove_supervisor(self, name, reusable=False):
        await self.fuse.step(
            lambda: asyncio.to_thread(self.supervisors.pop(name, Supervision()).abandon)
        )

    async def keep_supervisors(self, names):
        for name in self.supervisors.keys() - names:
            await self.remove_supervisor(name)

    def adopt(self, request):
        pass

    def export(self, values, executions):
        pass

    async def ask_for(self, demands):
        pass


async def life(home, supervisors, steps, spec, cancel_on):
    """One driver's life, until the job is final and cleared away, or the fuse blows."""
    fuse = Fuse(10**9)
    driver = Driver(home, LocalCluster(supervisors, fuse), FusedLedger(home.ledger, fuse))
    context = driver.context
    await driver.start()
    entry = {"spec": {"runtime": "process", **spec}, "tree": context.content.add(Tree({}).encoded)}
    submission = Submission(key="k", user="u", entries=[entry], secrets={"KEY": "value"})
    fuse.left = steps
    (id,) = await admission.submit(context, driver.crew.nodes, submission)
    while not fuse.blown and (
        not context.ledger.state(id).final or any(home.node.glob("*/attempts/*"))
    ):
        assert not context.broken.is_set()
        if cancel_on.exists() and not context.ledger.get(id).cancel:
            commands.cancel(context, [id], "u", False)
        await asyncio.sleep(0.002)
    await driver.halt()
    manifest = context.ledger.get(id).manifest
    context.ledger.close()
    return fuse.blown, manifest


ENDINGS = {
    "succeeded": ("true", ["1"]),
    "failed": ("exit 3", ["1", "2"]),
    "cancelled": ('touch "$EVIDENCE.ready"; sleep 600', ["1"]),
}


@pytest.mark.parametrize("state", ENDINGS)
def test_a_crash_after_any_step_changes_nothing(tmp_path, monkeypatch, state):
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), "/usr/bin", "/bin"]))
    (tmp_path / "podman").symlink_to(
        "/bin/false"
    )  # Trying the sandbox would take most of the time.
    ending, attempts = ENDINGS[state]
    for steps in count(1):
        home, evidence, supervisors = Home(tmp_path / f"home{steps}"), tmp_path / f"ran{steps}", {}
        home.create()
        script = f'echo $FETCH_ML_ATTEMPT | tee -a "$EVIDENCE" "$FETCH_ML_RESULTS_DIR/out"; [ $KEY ] && {ending}'
        spec = {
            "shell": script,
            "env": {"EVIDENCE": str(evidence)},
            "retries": 1,
            "secrets": ["KEY"],
        }
        ready = evidence.with_suffix(".ready")
        crashed, _ = asyncio.run(life(home, supervisors, steps, spec, ready))
        _, manifest = asyncio.run(life(home, supervisors, 10**9, spec, ready))
        run = home.runs / manifest.id
        assert (manifest.state, len(manifest.attempts)) == (state, len(attempts)), steps
        assert (
            evidence.read_text().split() == (run / "results/out").read_text().split() == attempts
        ), steps
        assert (run / f"logs/attempt-{attempts[-1]}.log").read_text() == f"{attempts[-1]}\n"
        assert json.loads((run / "manifest.json").read_text()) == manifest.model_dump(mode="json")
        assert not (supervisors or processes_of(manifest.id) or any(home.secrets.iterdir()))
        if not crashed:
            break
    assert steps > 10


def test_after_a_failed_commit_the_driver_reloads_and_goes_on(tmp_path):
    async def scenario():
        home, fuse = Home(tmp_path), Fuse(10**9)
        driver = Driver(home, LocalCluster({}, Fuse(10**9)), FusedLedger(home.ledger, fuse))
        await driver.start()
        running, context = asyncio.create_task(driver.run()), driver.context
        entry = {
            "spec": {"runtime": "process", "shell": "echo ran"},
            "tree": context.content.add(Tree({}).encoded),
        }
        fuse.left = 1
        (id,) = await admission.submit(
            context, driver.crew.nodes, Submission(key="k", user="u", entries=[entry])
        )
        await context.broken.wait()
        with pytest.raises(Unreachable):
            commands.cancel(context, [id], "u", False)
        fuse.left = 10**9
        assert await context.until(lambda: context.ledger.state(id) == "succeeded", 60)
        running.cancel()
        await driver.halt()
        return context.run_folder(id).log(9).read(0, 99)

    assert asyncio.run(scenario()) == b"ran\n"
