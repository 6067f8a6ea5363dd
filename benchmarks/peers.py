"""The peers, each with the same container and sandbox flags. Ray's run on the same Ray cluster."""

import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from tests.lab import Lab
from tests.slurm.real import real_slurm

_TUNE = """
import subprocess, sys, tempfile, time
import ray
from ray import tune
count, reuse, *command = sys.argv[1:]
ray.init(log_to_driver=False)
def trial(config):
    subprocess.run(command, check=True)
    return {"done": 1}
with tempfile.TemporaryDirectory() as folder:
    start = time.perf_counter()
    results = tune.Tuner(
        trial,
        tune_config=tune.TuneConfig(num_samples=int(count), reuse_actors=reuse == "True"),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    assert not results.errors
    print(time.perf_counter() - start)
"""


def bare_podman(lab: Lab, *command: str) -> list[str]:
    """The command that fetchml would run, without its init process."""
    (plan,) = lab.client.connection.post(
        "plans", **lab.client.prepare([lab.spec(["true"], runtime="podman")])
    )
    argv, own = plan["launch"]["argv"], plan["launch"]["folder"]
    flags = [
        flag.replace(own, str(lab.folder / "bare"))
        for flag in argv[: argv.index("--entrypoint=sh")]
    ]
    for folder in ("job/scratch/code", "job/tmp", "control"):
        (lab.folder / "bare" / folder).mkdir(parents=True, exist_ok=True)
    for flag in flags:
        if ":/fetchml/" in flag and flag.endswith(":rw"):
            Path(flag.removeprefix("--volume=").partition(":")[0]).mkdir(
                parents=True, exist_ok=True
            )
    root = argv[argv.index("--rootfs") + 1]
    return [
        *(f for f in flags if not f.startswith(("--name", "--label"))),
        "--rootfs",
        root,
        *command,
    ]


class RayJobs:
    """Through the HTTP API that its client uses, which spares the peer that client's start-up."""

    def __init__(self, lab: Lab) -> None:
        headers = {"Authorization": f"Bearer {(lab.folder / 'ray-token').read_text()}"}
        address = lab.client.status()["dashboard_url"]
        self._http = httpx.Client(
            base_url=f"{address}/api/jobs/", headers=headers, trust_env=False, timeout=300
        )

    def submit(self, command: list[str], **options: Any) -> str:
        body = {"entrypoint": shlex.join(command), "entrypoint_num_cpus": 1, **options}
        return str(self._http.post("", json=body).raise_for_status().json()["submission_id"])

    def wait(self, *ids: str) -> None:
        for id in ids:
            while (found := self._http.get(id).json())["status"] in ("PENDING", "RUNNING"):
                time.sleep(0.05)
            assert found["status"] == "SUCCEEDED", found["message"]


class Slurm:
    """Its list of ended jobs is read from a file, which spares it the cost of `squeue`."""

    def __init__(self, shell: Callable[[str], str], folder: Path) -> None:
        self._shell, self._folder = shell, folder

    def run(self, command: list[str], count: int = 1) -> None:
        """Submits that many batch jobs of one CPU, and waits until all have ended well."""
        (self._folder / "job.sh").write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
        wanted = len(self._ended()) + count
        self._shell("sbatch job.sh;" * count)
        while len(ended := self._ended()) < wanted:
            time.sleep(0.005)
        assert all("JobState=COMPLETED" in line for line in ended), ended[-1]

    def _ended(self) -> list[str]:
        return (self._folder / "ended").read_text().split("\n")[:-1]


@contextmanager
def tuned_slurm(cpus: int = 2) -> Iterator[Slurm]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        real_slurm(Path(folder), cpus) as shell,
    ):
        yield Slurm(shell, Path(folder))


def tune_seconds(lab: Lab, command: list[str], count: int, reuse: bool) -> float:
    """Only `fit` is timed."""
    variables = {**lab.variables, "RAY_ADDRESS": lab.client.status()["ray_address"]}
    said = subprocess.run(
        [sys.executable, "-c", _TUNE, str(count), str(reuse), *command],
        env=variables,
        capture_output=True,
        text=True,
    )
    assert not said.returncode, said.stderr
    return float(said.stdout.split()[-1])


def with_xargs(command: list[str], count: int) -> None:
    subprocess.run(["xargs", "-P2", "-n1", *command], input="x\n" * count, text=True, check=True)
