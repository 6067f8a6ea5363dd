"""A real MLflow server agrees with the manifest after every ending."""

import json
import socket

import httpx
import pytest

from tests.lab import GATE, python, until
from tests.projects import serving

pytestmark = pytest.mark.slow

ON = {"tracking": {"mlflow": True}}


def ask(job, path, /, **query):
    entry = job.manifest().tracking["mlflow"]
    return httpx.get(
        f"{entry['tracking_uri']}/{path}", params=query, trust_env=False, timeout=60
    ).json()


def closed(job):
    job.wait(240)
    until(
        lambda: job.manifest().tracking["mlflow"].get("teardown") == "done",
        200,
        lambda: job.manifest().tracking,
    )
    return run_of(job, job.manifest().tracking["mlflow"]["run_id"])


def run_of(job, id):
    run = ask(job, "api/2.0/mlflow/runs/get", run_id=id)["run"]
    return {
        **run["info"],
        **{
            kind: {each["key"]: each["value"] for each in items}
            for kind, items in run["data"].items()
        },
    }


def test_a_script_with_its_own_experiment_and_autolog_lands_in_the_jobs_run(lab, podman):
    script = """
        import mlflow, os
        from sklearn.linear_model import Ridge
        mlflow.set_experiment("the script's own")
        mlflow.sklearn.autolog(log_models=False, log_datasets=False)
        mlflow.start_run()
        mlflow.log_params({"lr": 0.001, "width": 99})
        Ridge().fit([[0], [1]], [0, 1])
        for step in range(3):
            mlflow.log_metric("own", step / 2, step=step)
        mlflow.log_text("kept", "note.txt")
        print("printed: 4")
        print(mlflow.start_run(nested=True).info.run_id, flush=True)
        os._exit(0)
    """
    keys = {
        "params": {"lr": "1e-3", "width": 32},
        "metrics": {"patterns": {"printed (log)": r"printed: (\d)"}},
    }
    job = lab.run(python(script), **keys, **ON, **podman)
    run, manifest = closed(job), job.manifest()
    assert (run["status"], run["tags"]["fetchml.code"]) == ("FINISHED", manifest.code.tree)
    assert {"lr": "1e-3", "width": "32", "attempt1.width": "99", "alpha": "1.0"}.items() <= run[
        "params"
    ].items()
    assert (run["metrics"]["own"], run["metrics"]["printed _log_"]) == (1, 4)
    assert job.history("own") == {"own": [(0, 0), (1, 0.5), (2, 1)]}
    assert manifest.metrics["own"] == 1
    assert ask(
        job, "get-artifact", run_id=run["run_id"], path="fetchml/manifest.json"
    ) == json.loads(job.read("manifest.json"))
    assert "note.txt" in str(ask(job, "api/2.0/mlflow/artifacts/list", run_id=run["run_id"]))
    assert run_of(job, job.logs().split()[-1])["status"] == "FINISHED"
    assert run["run_id"] in lab.cli("show", job.id).stdout


def test_a_metric_in_a_tools_files_and_in_mlflow_is_in_both_records_once(lab):
    script = """
        import json, os, urllib.request as u
        point = {"run_id": os.environ["MLFLOW_RUN_ID"], "key": "both", "value": 2, "step": 1, "timestamp": 1}
        address = os.environ["MLFLOW_TRACKING_URI"] + "/api/2.0/mlflow/runs/log-metric"
        u.urlopen(u.Request(address, json.dumps(point).encode(), {"Content-Type": "application/json"}))
        json.dump({"log_history": [{"both": 2, "only_here": 3, "step": 1}]}, open("trainer_state.json", "w"))
    """
    job = lab.run(python(script), **ON)
    run = closed(job)["run_id"]
    assert job.history() == {"both": [(1, 2)], "only_here": [(1, 3)]}
    for name in job.history():
        points = ask(job, "api/2.0/mlflow/metrics/get-history", run_id=run, metric_key=name)
        assert len(points["metrics"]) == 1


def test_mlflow_is_reached_from_each_runtime(lab, runtime):
    fetch = "import os, urllib.request as u; print(u.urlopen(os.environ['MLFLOW_TRACKING_URI'] + '/health').status)"
    assert lab.run(python(fetch), **ON, **runtime).logs() == "200\n"


@pytest.mark.parametrize("network", ["private", "none"])
def test_the_way_to_mlflow_opens_nothing_else(lab, podman, network):
    script = """
        import os, socket, sys, urllib.request
        uri = os.environ["MLFLOW_TRACKING_URI"]
        print(urllib.request.urlopen(uri + "/health").status, socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))) != 0)
        try:
            urllib.request.urlopen(uri[:-4] + "zzzz/health")
        except OSError as refusal:
            print(refusal.code)
    """
    with socket.create_server(("127.0.0.1", 0)) as other:
        job = lab.run([*python(script), other.getsockname()[1]], sandbox={"network": network}, **ON)
    assert job.logs() == "200 True\n403\n"


def test_each_ending_closes_the_run(lab):
    lab.configure(max_losses=1)
    cancelled = lab.printed(lab.submit(f"trap 'exit 0' TERM; {GATE}", **ON), "waiting")
    lost = lab.hold(**ON)
    queued = lab.submit("true", resources={"cpus": 4}, **ON)
    until(lambda: queued.manifest().tracking.get("mlflow", {}).get("run_id"))
    queued.cancel()
    assert run_of(lost, lost.manifest().tracking["mlflow"]["run_id"])["status"] == "RUNNING"
    cancelled.cancel()
    lab.kill_supervisor(lost)
    failed, late = lab.submit("exit 137", **ON), lab.submit("sleep 600", timeout=0.2, **ON)
    endings = {
        cancelled: "KILLED",
        queued: "KILLED",
        lost: "FAILED",
        failed: "FAILED",
        late: "FAILED",
    }
    for job, status in endings.items():
        run = closed(job)
        assert (run["status"], run["tags"]["fetchml.reason"]) == (status, job.manifest().reason)


def test_a_driver_crash_leaves_one_closed_run(lab):
    fetch = (
        "import os, urllib.request as u; u.urlopen(os.environ['MLFLOW_TRACKING_URI'] + '/health')"
    )
    job = lab.hold(f'python3 -c "{fetch}"', **ON)
    server = lab.mlflow_processes()
    lab.kill_driver()
    assert closed(lab.release(job))["status"] == "FINISHED"
    assert lab.mlflow_processes() == server


def test_a_server_killed_during_a_job_delays_only_the_teardown(lab):
    job = lab.hold(
        'echo loss: 3; echo m > "$FETCH_ML_RESULTS_DIR/m"',
        metrics={"patterns": {"loss": r"loss: (\d)"}},
        **ON,
    )
    for process in lab.mlflow_processes():
        process.kill()
    manifest = lab.succeeded(lab.release(job)).manifest()
    assert (manifest.tracking["mlflow"]["teardown"], manifest.results.files) == ("pending", 1)
    lab.run("true")
    run = closed(job)
    assert (run["status"], run["metrics"]) == ("FINISHED", {"loss": 3})
    assert json.loads(job.read("manifest.json"))["tracking"]["mlflow"]["teardown"] == "done"


def test_an_existing_server_is_used_and_a_broken_one_stops_no_job(lab, tmp_path):
    shared = lab.cli("mlflow").stdout.strip()
    job = lab.run(
        "true", tracking={"mlflow": {"tracking_uri": shared + "/", "experiment": "named"}}
    )
    assert (
        closed(job)["experiment_id"]
        == ask(job, "api/2.0/mlflow/experiments/get-by-name", experiment_name="named")[
            "experiment"
        ]["experiment_id"]
    )
    with serving(tmp_path) as host:
        job = lab.run("true", tracking={"mlflow": True, "tracking_uri": f"http://{host}"})
    entry = job.manifest().tracking["mlflow"]
    assert (entry["teardown"], host in entry["problem"]) == ("pending", True)
    job.remove(force=True)


def test_a_sweep_names_its_best_trial_and_the_parameters_of_each(lab):
    spec = lab.spec(
        ["echo", "score {x}"], name="fit", metrics={"patterns": {"score": r"score (\d)"}}, **ON
    )
    sweep = lab.client.sweep(spec, {"x": [1, 2]}, metric="score", mode="max")
    assert sweep.wait(240) == "succeeded"
    best = sweep.best()
    run = closed(best)
    assert run["run_name"] == "fit 2: x=2"
    parent = run["tags"]["mlflow.parentRunId"]
    until(lambda: run_of(best, parent).get("metrics", {}).get("best_score") == 2)
    assert run_of(best, parent)["tags"]["fetchml.best_job"] == best.id
    assert "workflowType=machine_learning" in lab.cli("mlflow").stderr
