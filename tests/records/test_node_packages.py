"""The record of a job with no dependency file, when the node's own packages change."""

import json
import subprocess
import sys

from fetchml_ray.agent.probe.packages import installed_packages
from tests.lab import BIN, python, write
from tests.managing.asking import rerun
from tests.projects import wheel
from tests.simulation.world import simulated

OLD, NEW = {"six": "1.15.0", "gone": "1"}, {"six": "1.17.0", "added": "2"}
CHANGES = "added 2 (was missing), gone is gone (was 1), six 1.17.0 (was 1.15.0)"


def test_each_listing_has_what_is_installed_at_that_time(tmp_path):
    def uv(*arguments):
        subprocess.run([BIN / "uv", "-q", "--offline", *arguments], cwd=tmp_path, check=True)

    uv("venv", "--python", sys.executable, venv := tmp_path / "venv")
    own_python = str(venv / "bin/python")
    assert installed_packages(own_python) == {}
    for version in ("9", "10"):
        write(tmp_path, {(name := f"moving-{version}-py3-none-any.whl"): wheel("moving", version)})
        uv("pip", "install", "--python", venv, name)
        assert installed_packages(own_python) == {"moving": version}
    (site,) = venv.glob("lib/*/site-packages")
    hidden = {"Moving-99.dist-info/METADATA": "Name: Moving\nVersion: 99\n", "half.dist-info/x": ""}
    write(site, {"more.pth": str(write(tmp_path / "more", hidden))})
    assert installed_packages(own_python) == {"moving": "10"}
    uv("pip", "uninstall", "--python", venv, "moving")
    assert installed_packages(own_python) == {"Moving": "99"}


def test_the_manifest_has_the_packages_that_the_job_itself_finds(lab):
    job = lab.run(
        python("""
            import importlib.metadata, json
            print(json.dumps({d.name: d.version for d in importlib.metadata.distributions()}))
        """)
    )
    assert job.manifest().environment.packages == json.loads(job.logs())


@simulated()
async def test_a_job_that_waited_through_an_upgrade_records_the_new_versions(world):
    head = world.cluster.nodes["head"]
    head.packages = OLD
    await world.running(first := await world.submit(seconds=60, resources={"gpus": 2}))
    await world.waits_for(second := await world.submit(resources={"gpus": 2}), "place 1")
    await world.until(lambda: head.facts.work.attempt(second, 1).path.exists())
    head.packages = NEW
    jobs = await world.ended(first, second)
    assert [(job.environment.packages, job.notices) for job in jobs] == [(OLD, []), (NEW, [])]


@simulated()
async def test_a_rerun_says_how_its_packages_differ(world):
    async def ended(id):
        await world.until(lambda: world.promises.count(f"id = '{id}' AND state = 'succeeded'"))
        return await world.job(id)

    world.cluster.nodes["head"].packages = OLD
    first = await world.ended(await world.submit())
    assert (await ended(await rerun(world, first.id))).notices == []
    world.cluster.nodes["head"].packages = NEW
    await world.cancel(never_ran := await rerun(world, first.id, hold=True))
    assert await world.remove(first.id)
    again = await ended(await rerun(world, never_ran))
    (notice,) = again.notices
    assert CHANGES in notice
    assert (again.environment.packages, again.environment.expected) == (NEW, {})


@simulated()
async def test_a_retry_says_how_its_packages_differ(world):
    world.cluster.nodes["head"].packages = OLD
    await world.running(id := await world.submit(codes=[1, 0], retries=1))
    world.cluster.nodes["head"].packages = NEW
    (notice,) = (await world.ended(id)).notices
    assert f"attempt 1 had: {CHANGES}" in notice


@simulated()
async def test_a_job_starts_even_if_they_cannot_be_listed_again_and_says_so(world):
    head = world.cluster.nodes["head"]
    await world.running(await world.submit(seconds=20, resources={"gpus": 2}))
    await world.waits_for(id := await world.submit(resources={"gpus": 2}), "place 1")
    await world.until(lambda: head.facts.work.attempt(id, 1).path.exists())
    head.broken_calls = {"ListPackages"}
    job = await world.ended(id)
    assert job.state == "succeeded"
    assert ["could not be listed" in notice for notice in job.notices] == [True]
