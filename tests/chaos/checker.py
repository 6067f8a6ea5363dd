"""Judging a chaos run by what its jobs wrote down, and holding the records against that."""

import json
from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

import httpx

from tests.lab import containers_of, processes_of

MLFLOW = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}


class Run(NamedTuple):
    attempt: int
    starts: int
    first: float
    last: float
    node: str
    gpus: list
    code: int | None


def read_evidence(folder):
    runs = defaultdict(list)
    for file in folder.iterdir():
        if lines := [line.split() for line in file.read_text().splitlines()]:
            times = [float(line[1]) for line in lines]
            code = next((int(w[2]) for w in lines if w[0] == "end"), None)
            starts = sum(line[0] == "start" for line in lines)
            gpus = list(map(int, lines[0][3].split(",")))
            runs[file.stem].append(
                Run(int(file.suffix[1:]), starts, min(times), max(times), lines[0][2], gpus, code)
            )
    return {job: sorted(each) for job, each in runs.items()}


def violations(lab, plans, cancelled, evidence):
    """`plans` has the spec of each job whose id was returned."""
    runs = read_evidence(evidence)
    yield from (f"job {id} ran and was never accepted" for id in runs.keys() - plans.keys())
    yield from overbooking(plans, runs)
    for id, spec in plans.items():
        job = lab.client.get_job(id)
        found = about_job(job, spec, runs.get(id, []), id in cancelled)
        yield from (f"job {id}: {problem}" for problem in found)
    if left := [
        name for name in containers_of("") if name.rpartition("-")[2].partition(".")[0] in plans
    ]:
        yield f"containers are left: {left}"


def overbooking(plans, runs):
    changes = [
        (at, sign * min(1, plans[id].resources.gpus), (run.node, gpu))
        for id in runs.keys() & plans.keys()
        for run in runs[id]
        for gpu in run.gpus
        for at, sign in ((run.first, 1), (run.last + 1e-6, -1))
    ]
    held = Counter()
    for at, share, card in sorted(changes):
        held[card] += share
        if held[card] > 1 and share > 0:
            yield f"GPU {card} was overbooked at {at}"


def about_job(job, spec, runs, was_cancelled):
    manifest, code = job.manifest(), spec.params["code"]
    if any(run.starts > 1 for run in runs) or any(a.last >= b.first for a, b in pairwise(runs)):
        yield "two attempts ran at once, or one ran twice"
    if processes_of(job.id):
        yield "something of it still runs"
    if manifest.state not in ["failed" if code else "succeeded"] + ["cancelled"] * was_cancelled:
        yield f"it is {manifest.state} ({manifest.message})"
        return
    recorded = {
        attempt.number: [gpu.index for gpu in attempt.gpus] for attempt in manifest.attempts
    }
    if any(recorded.get(run.attempt) != run.gpus for run in runs):
        yield "an attempt ran that the manifest lacks, or on other GPUs"
    if runs and runs[-1].last > manifest.finished_at.timestamp():
        yield "it ran on after it was final"
    if manifest.state != "cancelled":
        last = len(manifest.attempts)
        if not runs or (runs[-1].attempt, runs[-1].code, manifest.exit_code) != (last, code, code):
            yield f"its outcome is not that of its last attempt ({manifest.message})"
        elif manifest.results.complete and (job.read("results/attempt"), manifest.metrics) != (
            b"%d" % last,
            {"attempt": last},
        ):
            yield "its results or metrics are not those of its last attempt"
    if json.loads(job.read("manifest.json")) != manifest.model_dump(mode="json") or job.verify():
        yield "its run folder disagrees with the ledger"
    if spec.tracking.mlflow and (manifest.attempts or manifest.tracking):
        entry = manifest.tracking["mlflow"]
        search = {
            "experiment_ids": [entry["experiment_id"]],
            "filter": f"tags.`fetchml.id` = '{job.id}'",
        }
        found = httpx.post(
            f"{entry['tracking_uri']}/api/2.0/mlflow/runs/search", json=search, trust_env=False
        ).json()
        if [run["info"]["status"] for run in found.get("runs", ())] != [MLFLOW[manifest.state]]:
            yield "MLflow does not have exactly one run with its outcome"
