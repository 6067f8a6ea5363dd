"""Fixtures that run jobs under a real keeper, with no cluster."""

import itertools
import os
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from fetchml_ray import JobSpec
from fetchml_ray.agent.attempt.stage import stage_attempt
from fetchml_ray.agent.probe.machine import probe
from fetchml_ray.launch.plan import plan_launch
from fetchml_ray.model.settings import Hardware
from fetchml_ray.model.states import Reason
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.launch_request import LaunchRequest
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.runner.supervision import Supervision
from fetchml_ray.system.units import MB
from tests import needs
from tests.lab import until, write

_NUMBERS = itertools.count(os.getpid() << 16)


class KeptJob(NamedTuple):
    id: str
    folder: AttemptFolder
    supervision: Supervision

    def log(self):
        return self.folder.log.read_text()

    def printed(self, text, times=1):
        until(lambda: self.log().count(text) >= times or self.supervision.wait(0), 200, self.log)
        assert self.log().count(text) >= times, self.log()
        return self

    def ended(self, timeout=200):
        outcome = self.supervision.wait(timeout)
        assert outcome, f"it still runs after {timeout} s:\n{self.log()}"
        return outcome

    def stop(self, timeout=20):
        self.supervision.stop(Reason.CANCELLED)
        return self.ended(timeout)


@pytest.fixture(scope="module")
def node_facts(tmp_path_factory):
    return probe(WorkFolder(tmp_path_factory.mktemp("work"), "home"), Hardware(), 0)


@pytest.fixture
def start(node_facts):
    """Starts a shell command among some files. Its grace is longer than any test waits."""

    def start_job(shell, files=None, runtime="process", version="", **keys):
        if runtime == "podman":
            needs.need_podman()
        id, spec = f"{next(_NUMBERS):012x}", JobSpec(shell=shell, **{"stop": {"grace": 600}} | keys)
        request = LaunchRequest(id, 1, "", spec, runtime, MB, version=version)
        stage_attempt(request, node_facts, node_facts.work.content, None)
        job = KeptJob(id, node_facts.work.attempt(id, 1), Supervision())
        write(job.folder.workspace, files or {})
        running.callback(job.supervision.abandon)
        job.supervision.start(plan_launch(request, node_facts), {})
        return job

    with ExitStack() as running:
        yield start_job
