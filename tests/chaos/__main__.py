"""`python -m tests.chaos`: a seeded storm of faults on two real Ray nodes. Exits 1 on a violation.

The seed fixes the jobs and the order of the faults. Their exact moments depend on the machine.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.chaos.checker import violations
from tests.lab import Lab, until
from tests.projects import copy_of_package, installed

WITNESS = Path(__file__).with_name("witness.py").read_text()
WEIGHTS = {
    "supervisor": 8,
    "keeper": 6,
    "driver": 5,
    "cancel": 5,
    "preemption": 5,
    "node": 0.7,
    "ray": 0.3,
}
GUARD = {
    "runner/keeper.py": (
        "self._stop(Reason.SUPERVISOR_LOST, now=True)",
        "self.folder.lock.unlink()",
    ),
    "runner/reaper.py": ("if not folder.path.exists():", "if True:"),
}
"""Taken out, a job outlives its supervisor unseen, and its slot is freed without the node's word."""


class Storm:
    def __init__(self, head, worker, seed, mlflow):
        self.head, self.worker, self.chance, self.mlflow = head, worker, random.Random(seed), mlflow
        self.evidence = head.folder.parent / "evidence"
        self.evidence.mkdir()
        self.plans, self.cancelled, self.faults = {}, set(), Counter()

    def submit(self, count, seconds=(0.1, 2), **keys):
        pick = self.chance.choice
        specs = [
            self.head.spec(
                ["python3", "-S", "-c", WITNESS, "{seconds}", "{code}", "{stubborn}"],
                params={
                    "seconds": self.chance.uniform(*seconds),
                    "code": pick([0, 0, 0, 3]),
                    "stubborn": pick([True, False]),
                },
                resources={"gpus": pick([0.5, 0.5, 1, 1, 2])},
                runtime=pick(["podman", "podman", "process"]),
                mounts=[{"source": self.evidence, "at": "evidence", "writable": True}],
                metrics={"patterns": {"attempt": r"attempt: (\d+)"}},
                tracking={"mlflow": pick([self.mlflow, False, False])},
                retries=pick([0, 0, 1]),
                **{"preemptible": pick([True, True, False]), **keys},
            )
            for _ in range(count)
        ]
        self.plans |= {
            job.id: spec
            for job, spec in zip(self.head.client.submit_many(specs), specs, strict=True)
        }

    def open_jobs(self):
        counts = self.head.client.status()["jobs"]
        return counts["queued"] + counts["running"]

    def join(self):
        self.worker.up("--cpus", 2, "--gpus", 2, "--join", self.head.client.status()["ray_address"])

    def strike(self, kind):
        """Returns whether it hit."""
        running = self.head.client.jobs("running")
        if not running:
            return False
        job = self.chance.choice(running)
        if kind in ("supervisor", "keeper"):
            with suppress(psutil.NoSuchProcess, IndexError):
                getattr(self.head, f"kill_{kind}")(job)
                return True
            return False
        if kind == "driver":
            self.head.kill_driver()
        elif kind == "cancel":
            job = self.chance.choice([job, *self.head.client.jobs("queued", limit=1)])
            self.cancelled.add(job.id)
            job.cancel()
        elif kind == "preemption":
            self.submit(2, priority=1, preemptible=False)
        elif kind == "node":
            self.worker.kill_ray()
            self.join()
        else:
            self.head.kill_ray()
            self.head.up()
        return True

    def run(self, jobs, kinds, seconds):
        self.submit(jobs, seconds)
        for number, kind in enumerate(kinds):
            left = jobs * (1 - number / len(kinds)) + 4
            until(lambda left=left: self.open_jobs() <= left, 600)
            while True:
                if self.open_jobs() < 4:
                    self.submit(4, seconds)
                time.sleep(self.chance.uniform(0, 1.5))  # The moment is what is tested.
                if self.strike(kind):
                    break
            self.faults[kind] += 1
            print(f"fault {number + 1}: {kind}, with {self.open_jobs()} jobs open", flush=True)
        until(lambda: not self.open_jobs(), 600)
        pending = list(map(self.head.client.get_job, self.plans))
        until(
            lambda: (
                not any(
                    e["teardown"] != "done"
                    for job in pending
                    for e in job.manifest().tracking.values()
                )
            ),
            600,
        )


def without_guard(folder):
    source = copy_of_package(folder / "source")
    for name, (old, new) in GUARD.items():
        file = source / "fetchml_ray" / name
        assert old in file.read_text(), f"{name} has changed; update GUARD"
        file.write_text(file.read_text().replace(old, new))
    return installed(folder / "venv", source)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--jobs", 300), ("--faults", 60), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument(
        "--without-guard",
        action="store_true",
        help="break fate-sharing, and succeed only if that is noticed",
    )
    asked = parser.parse_args()
    kinds = [
        *WEIGHTS,
        *random.Random(asked.seed).choices(list(WEIGHTS), WEIGHTS.values(), k=asked.faults),
    ][: asked.faults]
    random.Random(asked.seed).shuffle(kinds)
    base = Path(tempfile.mkdtemp(prefix="chaos-"))
    shared = {"RAY_AUTH_TOKEN_PATH": str(base / "token")}
    head = Lab(base / "head", shared, mount_roots=[str(base / "evidence")], max_losses=1000)
    worker = Lab(base / "worker", shared)
    if asked.without_guard:
        head.program = worker.program = without_guard(base)
        kinds = ["supervisor"] * asked.faults
    with head, worker:
        storm = Storm(
            head.up("--cpus", 2, "--gpus", 2, "--listen", "127.0.0.1"),
            worker,
            asked.seed,
            mlflow=not asked.without_guard,
        )
        storm.join()
        storm.run(asked.jobs, kinds, (6, 8) if asked.without_guard else (0.1, 2))
        found = list(violations(head, storm.plans, storm.cancelled, storm.evidence))
        endings = Counter(
            str(a.reason or "success")
            for id in storm.plans
            for a in head.client.get_job(id).manifest().attempts
        )
    print(
        *found,
        f"{len(storm.plans)} jobs; faults: {dict(storm.faults)}; attempts: {dict(endings)}",
        sep="\n",
    )
    print(f"{len(found)} violations")
    if bool(found) != asked.without_guard:
        sys.exit(f"the homes and the evidence are kept in {base}")
    shutil.rmtree(base)


main()
