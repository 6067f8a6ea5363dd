"""A home that the release wrote opens whole, and its work goes on."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from fetchml_ray import JobSpec
from tests import needs
from tests.compatibility import RECORDED, old_home
from tests.compatibility.asking import USER, ask
from tests.compatibility.comparing import lost_values
from tests.compatibility.old_home import KEY, KEYED, QUEUES, SWEEP
from tests.lab import Lab

pytestmark = pytest.mark.slow

IDS = json.loads((RECORDED / "ids.json").read_text())
LOG = "moving 1\nold data\naccuracy: 0.75\n"
"""The index has version 2 by now, so only the stored lock leads to version 1."""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The cluster, with its first answers. Every test finds the home as `gc` has left it."""
    folder = tmp_path_factory.mktemp("old")
    with (
        old_home.package_index(folder / "index", ["1", "2"]) as index,
        Lab(folder, index, queues=QUEUES) as lab,
    ):
        old_home.restore(folder)
        lab.up("--cpus", 2, "--gpus", 1)
        first = old_home.answers(lab, IDS)
        freed = ask(lab, "gc", "--json")
        yield SimpleNamespace(
            lab=lab,
            client=lab.client,
            then=json.loads(old_home.recorded("answers.json", folder)),
            first=first,
            freed=freed,
            after_gc=old_home.answers(lab, IDS),
        )


@pytest.fixture(autouse=True)
def same_user(monkeypatch):
    monkeypatch.setenv("FETCH_ML_USER", USER)


@pytest.fixture
def lock(old):
    """The environment of the old jobs, which can be built only on the Python that it names."""
    environment = old.then["show succeeded"]["environment"]
    minor = environment["python"].rpartition(".")[0]
    needs.need(
        sys.version.startswith(f"{minor}.") or shutil.which(f"python{minor}"), f"Python {minor}"
    )
    return environment["lock"]


def test_every_recorded_answer_is_still_given(old):
    assert list(lost_values(old.then, old.first)) == []


def test_gc_frees_nothing_that_is_needed(old):
    assert old.freed["content"] == 0
    assert list(lost_values(old.then, old.after_gc)) == []


def test_get_copies_the_old_results(old, tmp_path):
    ask(old.lab, "get", IDS["succeeded"], tmp_path)
    assert (tmp_path / "results/model.txt").read_text() == "lr 0.5\n"
    assert (tmp_path / "workspace/notes.txt").read_text() == "made in the workspace\n"
    assert (tmp_path / "results/predict.sh").stat().st_mode & 0o100
    assert (tmp_path / "results/empty").is_dir()
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert list(lost_values(old.then["show succeeded"], manifest)) == []


def test_verify_holds_files_to_the_old_hashes(old):
    job = old.client.get_job(IDS["succeeded"])
    assert job.verify() == {}
    model = old.lab.folder / "home/runs" / job.id / "results/model.txt"
    kept = model.read_bytes()
    model.write_text("lr 0.6\n")
    problems = job.verify()
    model.write_bytes(kept)
    assert problems == {"results/model.txt": "changed"}


def test_a_rerun_has_the_old_code_lock_and_data(old, lock):
    again = old.lab.succeeded(old.client.get_job(ask(old.lab, "rerun", IDS["succeeded"]).strip()))
    assert again.logs() == LOG
    assert again.manifest().environment.lock == lock
    assert again.manifest().snapshot.id == old.then["show succeeded"]["snapshot"]["id"]


def test_a_failed_job_is_resumed_from_its_old_files(old, lock):
    again = old.client.rerun(IDS["failed"], resume=True, retries=0)
    assert again.wait(120).exit_code == 3
    assert again.read("results/tries.txt") == b"attempt 1\nattempt 2\nattempt 1\n"


def test_the_queued_job_runs_with_its_code_data_and_secret(old):
    job = old.client.get_job(IDS["queued"])
    assert job.state == "queued"
    old.lab.configure(queues={name: {} for name in QUEUES})
    assert old.lab.succeeded(job).logs() == "queued code\nlr 0.5\nhello\n"


def test_the_same_key_gives_the_same_job_and_the_same_sweep(old):
    spec = JobSpec(**KEYED)
    assert old.client.submit(spec, key=KEY).id == IDS["keyed"]
    assert old.client.submit(spec, key="another").id != IDS["keyed"]
    assert old.client.sweep(spec, warn=False, **SWEEP).id == IDS["sweep"]


def test_the_sweep_can_be_extended(old, lock):
    ask(old.lab, "extend", IDS["sweep"], 1)
    sweep = old.client.get_sweep(IDS["sweep"])
    assert sweep.wait(120) == "succeeded"
    first, second, third = sweep.jobs()
    assert [first.id, second.id] == [IDS["trial 1"], IDS["trial 2"]]
    assert (third.logs(), third.manifest().environment.lock) == (LOG, lock)
    assert third.params not in (first.params, second.params)
    assert sweep.best() == min(first, second, third, key=lambda trial: trial.params["lr"])
