"""A sample of the recorded cuts, on the simulated cluster. `make frameworks` runs them all."""

import functools
import random

import pytest

from tests.frameworks import simulated_job
from tests.frameworks.cuts import WAYS, Cut, cuts_of, points_in
from tests.frameworks.judge import Verdict
from tests.frameworks.operations import Operation
from tests.frameworks.programs import PROGRAMS
from tests.frameworks.recording import Recording
from tests.frameworks.simulated_job import run_cut

SAMPLE = 4


@functools.cache
def recording_of(name):
    return Recording.load(PROGRAMS[name])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_job_resumes_from_the_newest_save_that_its_framework_can_load(name, way):
    recording = recording_of(name)
    cuts = cuts_of(recording.program, recording.operations, every_sync=True)
    sample = random.Random(f"{name} {way}").sample([c for c in cuts if c.way == way], SAMPLE)
    faults = {str(cut): run_cut(recording, cut)[1] for cut in sample}
    assert faults == dict.fromkeys(faults)


def test_each_operation_is_a_point_but_only_three_of_a_run_of_writes():
    first = [("open", "a"), *[("write", "a")] * 7, ("write", "b"), ("close", "a")]
    run = [("mkdir", "out"), ("step", "1"), *first, ("step", "2"), ("unlink", "a"), ("step", "3")]
    points = points_in([Operation(0, *each) for each in [*run, ("open", "c")]])
    assert points == [*((1, 0, at) for at in (0, 1, 4, 7, 8, 9, 10)), (2, 0, 0), (2, 0, 1)]


def test_the_judge_notices_a_save_that_was_not_synced(monkeypatch):
    recording, cut = recording_of("torch"), Cut.parse("torch/2/0/0/loss/between")
    assert run_cut(recording, cut)[1] is None
    monkeypatch.setattr(simulated_job, "_SYNC_INTERVAL_S", 3600)
    monkeypatch.setattr(simulated_job._OnTheCluster, "sync", simulated_job._OnTheCluster.train)
    assert run_cut(recording, cut)[1].kind == "lost progress"


@pytest.mark.parametrize(
    ("verdict", "kind"), [(Verdict(1, False), "wrong weights"), (Verdict(None, False), "failed")]
)
def test_the_judge_notices_what_a_later_attempt_does(monkeypatch, verdict, kind):
    recording = recording_of("torch")
    monkeypatch.setattr(Recording, "_start_of", lambda *_: verdict)
    assert run_cut(recording, Cut.parse("torch/2/0/0/kill/between"))[1].kind == kind
