"""Sweeps on a real cluster."""

import csv
import io
import json
import sys

import pytest

import fetchml_ray as fm
from tests.lab import GATE, python, until, write
from tests.tracking.test_mlflow import closed, run_of

SCORED = {"metrics": {"patterns": {"score": r"score (\S+)"}}}
BY_SCORE = {"metric": "score", "mode": "max"}
ECHO = ["echo", "score", "{x}"]


@pytest.mark.slow
def test_a_sweep_outlives_its_client_and_its_driver(lab, tmp_path):
    script = f"""
        import fetchml_ray as fm
        spec = fm.JobSpec(code=None, runtime="process", shell="echo $FETCH_ML_PARAM_X >> {tmp_path}/ran; echo score $FETCH_ML_PARAM_X", **{SCORED})
        sweep = fm.connect().sweep(spec, {{"x": fm.uniform(0, 1)}}, trials=8, max_parallel=2, sampler="tpe", key="survivor", **{BY_SCORE})
        print(sweep.id, flush=True)
        sweep.wait()
    """
    client = lab.start(*python(script)[1:], program=sys.executable)
    sweep = lab.client.get_sweep(client.stdout.readline().strip())
    client.kill()
    client.communicate()
    until(lambda: sweep.status()["ended"] >= 2)
    lab.kill_driver()
    assert lab.cli(*python(script)[1:], program=sys.executable).stdout.strip() == sweep.id
    values = [job.params["x"] for job in sweep.jobs()]
    assert sorted(map(float, (tmp_path / "ran").read_text().split())) == sorted(set(values))
    assert (sweep.state, len(values), sweep.best().params["x"]) == ("succeeded", 8, max(values))
    with pytest.raises(fm.Refused, match="another space"):
        lab.client.sweep(lab.spec(ECHO), {"x": [1]}, key="survivor")


@pytest.mark.slow
def test_the_commands_take_a_sweeps_id(lab, tmp_path):
    file = "command: echo score {x} {tag}\nmetrics: {patterns: {score: 'score (\\S+)'}}\nsweep: {space: {tag: ['=1+1']}, metric: score, mode: min}"
    done = lab.cli(
        "sweep",
        write(tmp_path, {"fetchml.yaml": file}),
        "--grid",
        "x=nan,2,1e-3",
        "--grid",
        "idle=0",
    )
    id = done.stdout.strip()
    assert "idle is swept and used nowhere" in done.stderr
    follower = lab.submit("true", after=id[:6])
    lab.cli("wait", id)
    rows = list(csv.DictReader(io.StringIO(lab.cli("show", id, "--csv").stdout)))
    assert [(row["x"], row["score"], row["tag"]) for row in rows] == [
        ("0.001", "0.001", "'=1+1"),
        ("2", "2.0", "'=1+1"),
        ("nan", "", "'=1+1"),
    ]
    assert json.loads(lab.cli("show", id, "--json").stdout)["best"] == rows[0]["id"]
    assert lab.cli("logs", id).stdout.split()[1::3] == ["nan", "2", "1e-3"]
    assert len(json.loads(lab.cli("ls", "--sweep", id, "--json").stdout)) == 3
    lab.cli("get", id, tmp_path / "got")
    assert len(list(tmp_path.glob("got/*/manifest.json"))) == 3
    assert "only 3 points" in lab.cli("extend", id, 1, code=2).stderr
    assert lab.succeeded(follower).manifest().started_at > max(
        j.manifest().finished_at for j in lab.client.jobs_of(id)
    )
    assert id in lab.cli("ls", "--sweeps", "--state", "succeeded").stdout
    assert id not in lab.cli("ls", "--sweeps", "--state", "running").stdout
    assert id not in lab.cli("ls", "--sweeps", "--user", "nobody-else").stdout
    lab.cli("rm", id)
    assert id not in lab.cli("ls", "--sweeps").stdout
    assert not (lab.home.runs / rows[0]["id"]).exists()


@pytest.mark.slow
def test_cancel_extend_and_rerun_failed(lab, tmp_path):
    spec = lab.spec(
        f"[ -e {tmp_path}/fixed ] || {{ {GATE}; }}; echo $FETCH_ML_PARAM_X",
        runtime="process",
        environment={"packages": ["six"]},
    )
    sweep = lab.client.sweep(spec, {"x": fm.randint(0, 10**6)}, trials=3, max_parallel=2)
    lab.printed(until(sweep.jobs)[0], "waiting")
    first = [job.params for job in sweep.jobs()]
    sweep.cancel()
    assert (sweep.wait(60), [job.state for job in sweep.jobs()]) == ("cancelled", ["cancelled"] * 2)
    (tmp_path / "fixed").touch()
    sweep.rerun_failed()
    sweep.extend(1)
    assert len(list(sweep.as_completed(90))) >= 4
    assert (sweep.state, [job.state for job in sweep.jobs()]) == ("succeeded", ["succeeded"] * 4)
    assert [job.params for job in sweep.jobs()[:2]] == first
    assert len({job.manifest().environment.lock for job in sweep.jobs()}) == 1


@pytest.mark.slow
def test_a_poor_trial_is_stopped_from_its_live_metric(lab):
    script = f"for n in 1 2; do echo score $FETCH_ML_PARAM_X; done; [ $FETCH_ML_PARAM_X = 1 ] && {{ {GATE}; }}; true"
    sweep = lab.client.sweep(
        lab.spec(script, **SCORED),
        {"x": [5, 7, 1]},
        max_parallel=1,
        early_stopping="asha",
        **BY_SCORE,
    )
    assert sweep.wait(90) == "succeeded"
    reasons = [(job.params["x"], job.manifest().reason) for job in sweep.jobs()]
    assert reasons == [(5, None), (1, "early_stopped"), (7, None)]
    assert [axes.get_title() for axes in sweep.plot().axes] == [
        "Learning curves",
        "Best so far",
        "By x",
    ]
    assert list(sweep.to_pandas()["x"]) == [7, 5, 1]


@pytest.mark.slow
def test_a_reused_supervisor_gives_a_fresh_container_and_yields_to_the_queue(lab, podman):
    script = f"[ $FETCH_ML_PARAM_X = 2 ] && {{ {GATE}; }}; [ ! -e /tmp/left ] && touch /tmp/left"
    sweep = lab.client.sweep(
        lab.spec(script, resources={"gpus": 2}, **podman), {"x": range(5)}, reuse_supervisors=True
    )
    third = lab.printed(until(sweep.jobs)[2], "waiting")
    urgent = lab.submit("true", resources={"gpus": 2}, priority=1)
    lab.waits_for(urgent, "2 GPUs")
    lab.release(third)
    assert sweep.wait(90) == "succeeded"
    attempts = [job.manifest().attempts[0] for job in sweep.jobs()]
    assert len({attempt.supervisor_pid for attempt in attempts[:3]}) == 1
    assert attempts[2].finished_at < urgent.manifest().started_at < attempts[3].started_at


@pytest.mark.slow
def test_trials_are_children_of_one_mlflow_run(lab):
    sweep = lab.client.sweep(lab.spec(ECHO, tracking={"mlflow": True}), {"x": [1, 2]})
    sweep.wait(240)
    (parent,) = {closed(job)["tags"]["mlflow.parentRunId"] for job in sweep.jobs()}
    until(lambda: run_of(sweep.jobs()[0], parent)["status"] == "FINISHED")


def test_names_and_logs_are_escaped_in_html(lab):
    sweep = lab.client.sweep(lab.spec(["echo", "{x}"], name="<b>n"), {"x": ["<script>"]})
    sweep.wait(60)
    for html in (sweep._repr_html_(), sweep.jobs()[0]._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "&lt;b&gt;n" in html
        assert "<script>" not in html
    assert "1 of 1 trials ended" in str(sweep)


def test_a_plot_marks_the_trials_that_still_run(lab):
    script = f"echo score $FETCH_ML_PARAM_X; [ $FETCH_ML_PARAM_X = 5 ] || {{ {GATE}; }}"
    sweep = lab.client.sweep(lab.spec(script, **SCORED), {"x": [5, 1]}, **BY_SCORE)
    until(lambda: len(sweep.jobs()) == 2 and all(job.metrics() for job in sweep.jobs()))
    sweep.jobs()[0].wait(60)
    assert {text.get_text() for text in sweep.plot().legends[0].texts} == {"best", "running"}
