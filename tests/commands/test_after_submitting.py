"""Changing, finding and chaining from the command line, with real jobs."""

import csv
import io
import json

import pytest

from fetchml_ray.cli.main import TASKS
from tests.jobs.terminal import OnTerminal
from tests.lab import until

LOSS = {"metrics": {"patterns": {"loss": r"loss (\S+)"}}}


@pytest.mark.slow
def test_jobs_are_found_sorted_and_removed_by_filters(lab):
    rates = {"a": 0.1, "b": "1e-3", "c": 0.002}
    jobs = [
        lab.submit(f"echo loss {lr}", name=name, params={"lr": lr}, tags=["found"], **LOSS)
        for name, lr in rates.items()
    ]
    list(lab.client.as_completed(jobs, 90))
    small = "--tag=found", "--where", "params.lr < 0.01"
    listed = lab.cli(
        "ls", *small, "--sort", "-metrics.loss", "--columns=name,metrics.loss", "--csv"
    )
    assert listed.stdout.split() == ["name,metrics.loss", "c,0.002", "b,0.001"]
    frame = lab.client.jobs(tag="found", since="1h", sort="metrics.loss").to_pandas()
    assert list(frame["name"]) == ["b", "c", "a"]
    assert "spelling" in lab.cli("rm", "--where", "not metrics.los > 1", code=2).stderr
    assert "would remove 2 jobs" in lab.cli("rm", *small, "--dry-run").stderr
    with OnTerminal(lab, "rm", *small) as terminal:
        terminal.shows("Go on?")
        terminal.type("n\n")
        assert terminal.exit_code() == 1
    assert len(lab.client.jobs(tag="found")) == 3
    lab.cli("rm", *small)
    assert lab.client.jobs(tag="found") == jobs[:1]
    assert "found" in lab.cli("usage").stdout


@pytest.mark.slow
def test_a_held_job_is_changed_released_and_cancelled_by_its_tag(lab):
    job = lab.client.get_job(lab.cli("submit", "--hold", "--", "sleep", "600").stdout.strip())
    lab.waits_for(job, "release")
    lab.cli("update", job.id, "--priority=3", "--tag=long")
    lab.cli("release", job.id)
    until(lambda: job.state == "running")
    assert "would cancel 1 job" in lab.cli("cancel", "--tag=long").stderr
    assert (job.wait(60).state, job.manifest().priority) == ("cancelled", 3)


@pytest.mark.slow
def test_the_time_limit_of_a_running_job_moves_both_ways(lab):
    job = lab.hold(timeout=5)
    job.update(timeout="1h")
    assert lab.submit("sleep 600", timeout=6).wait(60).reason == "timeout"
    assert job.state == "running"
    lab.cli("update", job.id, "--timeout=1s")
    assert job.wait(60).reason == "timeout"


@pytest.mark.slow
def test_two_jobs_feed_a_third_which_cannot_change_their_files(lab, container):
    first, second = lab.hold("echo a > $FETCH_ML_RESULTS_DIR/a"), lab.submit("echo b > b")
    script = "cat one/results/a in/two/workspace/b; ! touch one/results/a 2>/dev/null"
    third = lab.submit(script, inputs=[f"{first.id}:one", f"{second.id}:in/two"], **container)
    lab.waits_for(third, first.id)
    lab.release(first)
    assert lab.succeeded(third).logs() == "a\nb\n"
    assert lab.succeeded(lab.client.rerun(third.id)).logs() == "a\nb\n"


def test_a_copy_of_a_running_job_has_its_manifest(lab, tmp_path):
    job = lab.hold()
    lab.cli("get", job.id, tmp_path / "copy")
    assert json.loads((tmp_path / "copy/manifest.json").read_bytes())["state"] == "running"


@pytest.mark.slow
def test_csv_has_no_terminal_escape_or_formula(lab):
    sweep = lab.client.sweep(lab.spec("true"), {"x": ["\x1b[2Jred", "=1+1"]}, warn=False)
    sweep.wait(60)
    for command in (("show", sweep.id), ("ls", "--sweep", sweep.id)):
        text = lab.cli(*command, "--csv").stdout
        cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
        assert ("\x1b" in text, "red" in text, "'=1+1" in cells) == (False, True, True)


def test_the_shell_completes_commands_and_ids(lab):
    def completed(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        return lab.cli(variables={"_FETCHML_COMPLETE": "complete_bash", **words}).stdout.split()

    job = lab.submit("true")
    assert completed("fetchml sb") == ["sbatch"]
    assert completed(f"fetchml exec {job.id[:8]}") == [job.id]


def test_help_has_every_command_under_a_task(lab):
    offered = {"_FETCHML_COMPLETE": "complete_bash", "COMP_WORDS": "fetchml ", "COMP_CWORD": "1"}
    assert sorted(" ".join(TASKS.values()).split()) == sorted(
        lab.cli(variables=offered).stdout.split()
    )
    assert "Look inside a job:\n  exec " in lab.cli("--help").stdout
