"""What podman really enforces for this user, with no Ray. `make vm` runs it under cgroup v2."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from fetchml_ray import JobSpec
from fetchml_ray.agent.attempt.stage import stage_attempt
from fetchml_ray.agent.probe.doctor import examine_node
from fetchml_ray.agent.probe.machine import probe
from fetchml_ray.launch.plan import plan_launch
from fetchml_ray.model.settings import Hardware
from fetchml_ray.protocol.launch_request import LaunchRequest
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.runner.supervision import Supervision
from fetchml_ray.system.units import MB
from tests import needs
from tests.jobs.test_sandbox import INSIDE, assert_default_sandbox
from tests.lab import processes_of, python, until

SUPERVISE = """
import sys
from fetchml_ray.protocol.launch import Launch
from fetchml_ray.runner.supervision import Supervision
supervision = Supervision()
supervision.start(Launch.decode(sys.argv[1]), {})
supervision.wait(600)
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    needs.need_podman()
    # An emulated machine on a busy host takes minutes for its first container.
    with mock.patch("fetchml_ray.agent.probe.check_job._TIMEOUT_S", 280):
        found = probe(WorkFolder(tmp_path_factory.mktemp("node"), "test"), Hardware())
        assert found.podman, found.podman_problem
        yield found


def staged(facts, command, **keys):
    spec = JobSpec(command=command, cache=False, **keys)
    request = LaunchRequest(os.urandom(6).hex(), 1, "u", spec, "podman", MB)
    stage_attempt(request, facts, facts.work.content, None)
    return plan_launch(request, facts), facts.work.attempt(request.job, 1).log


def run(facts, command, **keys):
    (launch, log), supervision = staged(facts, command, **keys), Supervision()
    supervision.start(launch, {})
    return supervision.wait(240), log.read_text()


def look(facts, **keys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        outcome, log = run(facts, ["python3", "-c", INSIDE, __file__, port], **keys)
    assert not outcome.reason, (outcome, log)
    return json.loads(log)


def test_the_default_sandbox(facts):
    assert_default_sandbox(look(facts))


def test_h7_a_cgroup_is_relied_on_only_where_it_has_the_limit(facts):
    seen = look(facts, resources={"cpus": 0.5, "memory": "512MB"})
    controllers = facts.podman.controllers
    assert ("memory" in controllers) == (seen["memory_limit"] == str(512 * MB))
    assert ("cpu" in controllers) == (seen["cpu_quota"] == "50000")
    assert "cpu" in controllers or seen["cores"] == 1
    if (expected := os.environ.get("FETCH_ML_TEST_CONTROLLERS")) is not None:
        assert (controllers, facts.podman.oci_runtime[:4]) == (set(expected.split()), "crun")


def test_h7_a_job_over_its_memory_is_stopped(facts):
    hog = python("import time; held = b'x' * 400 * 2**20; time.sleep(200)")
    assert run(facts, hog, resources={"memory": "100MB"})[0].reason == "out_of_memory"


def test_a_job_cannot_start_more_processes_than_it_may(facts):
    forking = """
        import os, signal
        for count in range(200):
            try:
                os.fork() or signal.pause()
            except OSError:
                break
        print(count)
    """
    outcome, log = run(facts, python(forking), sandbox={"processes": 60})
    assert not outcome.reason, (outcome, log)
    assert int(log) < 60


def test_a_job_gets_its_stop_signal_at_its_timeout(facts):
    script = "trap 'echo told; exit' TERM; while :; do sleep 0.1; done"
    outcome, log = run(facts, ["sh", "-c", script], timeout=2)
    assert (outcome.reason, log.split()[-1]) == ("timeout", "told")


def test_a_job_dies_with_its_supervisor(facts):
    script = "trap '' TERM; setsid sleep 600 & echo running; wait"
    launch, log = staged(facts, ["sh", "-c", script])
    job = launch.variables["FETCH_ML_JOB_ID"]
    with subprocess.Popen([sys.executable, "-c", SUPERVISE, launch.encode()]) as supervisor:
        until(lambda: "running" in log.read_text())
        assert len(processes_of(job)) > 3
        supervisor.kill()
    until(lambda: not processes_of(job), what=lambda: processes_of(job))


def test_h8_a_mount_that_is_open_to_a_group_can_be_read(facts, tmp_path):
    if os.getuid() == 0:
        file, facts = tmp_path / "file", replace(facts, groups=(4321,))
        file.write_text("shared\n")
        file.chmod(0o040)
        os.chown(file, 1234, 4321)
    else:
        file = os.environ.get("FETCH_ML_TEST_GROUP_FILE")
        needs.need(file, "a file that only a group opens", "make vm")
    mounts = [{"source": str(Path(file).parent), "at": "data"}]
    assert run(facts, ["cat", "data/file"], mounts=mounts)[1] == "shared\n"
    assert "denied" in run(replace(facts, groups=()), ["cat", "data/file"], mounts=mounts)[1]


def test_doctor_sees_a_job_stopped_and_says_by_what(facts):
    (found,) = [each for each in examine_node(facts, 0) if each.topic == "memory limit"]
    assert "was stopped by" in found.text
    assert found.fine == ("memory" in facts.podman.controllers) != bool(found.fix)
