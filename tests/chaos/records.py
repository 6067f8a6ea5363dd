"""Saving what fetchml says after a storm, beside the evidence, so that judging needs no cluster."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict

import psutil

from fetchml_ray.client.job import Job
from fetchml_ray.client.listing import list_jobs
from fetchml_ray.model.errors import FetchError
from tests.chaos.cluster import patiently
from tests.lab import command_of, is_alive, until

_CLOSING_S = 60
"""For trackers and lost attempts' files, which may be seen to after a job is final."""


def save_records(storm):
    """Writes `records.json`, and has a copy of each run folder made under `runs/`."""
    cluster, client = storm.cluster, storm.cluster.client()
    ids = [job["id"] for job in list_jobs(client.connection, (), None)]
    # It removes the folders of attempts that never ran, which otherwise go within the hour.
    patiently(client.gc)
    end = time.monotonic() + _CLOSING_S
    with ThreadPoolExecutor(3) as threads:
        jobs = dict(zip(ids, threads.map(lambda id: _job(cluster, id, end), ids), strict=True))
    with suppress(AssertionError):
        until(lambda: not cluster.attempt_folders(), 5)
    left = [f"the folder {each}" for each in cluster.attempt_folders()]
    left += [
        f"the container {name}"
        for lab in cluster.hosts.labs
        for name in cluster.hosts.containers(lab)
    ]
    left += [
        f"the process {command_of(each)}"
        for each in psutil.process_iter(["environ"])
        if (each.info["environ"] or {}).get("FETCH_ML_JOB_ID") in jobs and is_alive(each)
    ]
    records = {
        "devices": cluster.devices,
        "asked": storm.workload.jobs,
        "asked_sweeps": storm.workload.sweeps,
        "strikes": [asdict(each) for each in storm.strikes],
        "seen_final": {id: sorted(states) for id, states in storm.seen_final.items()},
        "unexplained": sorted(storm.unexplained),
        "problems": storm.problems,
        "jobs": jobs,
        "sweeps": {each.id: each.status() for each in client.sweeps()},
        "status": client.status(),
        "mlflow": _mlflow_runs(client, jobs),
        "left": left,
    }
    (cluster.folder / "records.json").write_text(json.dumps(records))


def _is_open(manifest):
    is_pending = any(each.get("teardown") != "done" for each in manifest.tracking.values())
    is_owed = manifest.results and manifest.results.owed
    return is_pending or is_owed or any(each.owed for each in manifest.attempts)


def _job(cluster, id, end):
    job, error = Job(cluster.client().connection, id), None
    while _is_open(manifest := job.manifest()) and time.monotonic() < end:
        time.sleep(1)
    try:
        job.get(cluster.folder / "runs" / id)
    except (FetchError, OSError) as raised:
        error = str(raised)
    return {
        "manifest": manifest.model_dump(mode="json"),
        "events": [{**dict(each), "at": each.at.timestamp()} for each in job.events()],
        "error": error,
    }


def _mlflow_runs(client, jobs):
    entries = (job["manifest"]["tracking"].get("mlflow", {}) for job in jobs.values())
    if not (experiments := sorted({each.get("experiment_id") for each in entries} - {None})):
        return []
    search = json.dumps({"experiment_ids": experiments, "max_results": 50_000}).encode()
    route = "mlflow/api/2.0/mlflow/runs/search"
    with closing(
        patiently(lambda: client.connection.raw_response("POST", route, search))
    ) as answer:
        return json.loads(answer.read())["runs"]
