"""Environments and data: cold, prewarmed and unchanged."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import Figure, growth, new_lab, ratio, seconds
from benchmarks.peers import RayJobs
from fetchml_ray.system.units import MB
from tests.lab import Lab, python, write
from tests.projects import wheel

IMPORT = ["python", "-c", "import statsmodels.api"]


def start_delay(lab: Lab, code: Path) -> float:
    """From the end of the job that held the slot to the first line of this one."""
    holder = lab.hold(resources={"cpus": 2})
    job = lab.submit(python("import time; print(time.time())"), code=code)
    lab.waits_for(job, "place 1")
    time.sleep(3)  # How long it waits in the queue.
    lab.release(holder)
    ended = holder.wait().attempts[0].finished_at
    assert ended
    return float(lab.succeeded(job).logs()) - ended.timestamp()


def cold() -> tuple[float, float]:
    """Each needs a cluster and caches that have never seen the package."""
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as cache,
        new_lab(UV_CACHE_DIR=cache, PIP_NO_CACHE_DIR="1") as lab,
    ):
        peer, pip = RayJobs(lab), {"pip": ["statsmodels"]}
        theirs = seconds(lambda: peer.wait(peer.submit(IMPORT, runtime_env=pip)))
        return seconds(lambda: lab.run(IMPORT, environment={"packages": ["statsmodels"]})), theirs


def cold_and_prewarmed(scratch: Path) -> Iterator[Figure]:
    times = map(statistics.median, zip(*(cold() for _ in range(3)), strict=True))
    yield ratio(
        "a first job that needs statsmodels, time over Ray Jobs with pip", *times, at_most=0.5
    )
    with new_lab() as lab:
        delays = []
        for number in range(5):
            name = f"new{number}-1-py3-none-any.whl"
            code = write(
                scratch / name, {name: wheel(f"new{number}"), "requirements.txt": f"six\n./{name}"}
            )
            delays.append([start_delay(lab, code), start_delay(lab, code)])
        yield ratio(
            "starting prewarmed over fully warm",
            *map(statistics.median, zip(*delays, strict=True)),
            at_most=1.2,
        )


def resubmitting(lab: Lab, scratch: Path) -> Figure:
    times = []
    for round in range(3):
        code = scratch / f"project{round}"
        for number in range(10_000):
            (code / str(number // 100)).mkdir(parents=True, exist_ok=True)
            (code / str(number // 100) / f"{number}.py").write_bytes(os.urandom(4096))
        time.sleep(2)  # Files that changed a moment ago are always read again.
        times.append([seconds(lambda code=code: lab.submit("true", code=code)) for _ in range(2)])
    first, again = map(statistics.median, zip(*times, strict=True))
    return ratio(
        "submitting 10,000 unchanged files again, over the first time", again, first, at_most=0.3
    )


def large_snapshot(lab: Lab, scratch: Path) -> Figure:
    with (write(scratch / "data", {}) / "large").open("wb") as stream:
        stream.writelines(os.urandom(MB) for _ in range(2048))
    with Lab(
        scratch / "worker", {"RAY_AUTH_TOKEN_PATH": lab.variables["RAY_AUTH_TOKEN_PATH"]}
    ) as worker:
        worker.up("--cpus", 3, "--join", lab.client.status()["ray_address"])
        keys = {"resources": {"cpus": 3}}
        lab.run("true", **keys)
        processes = [psutil.Process(), *lab.ray_processes(), *worker.ray_processes()]
        added = growth(processes, lambda: lab.run("true", snapshot=scratch / "data", **keys))
    return Figure(
        "most MB added to any process as a 2 GB snapshot goes to another node",
        max(added),
        at_most=200,
    )


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        yield from cold_and_prewarmed(Path(scratch))
        with new_lab() as lab:
            lab.cli("drain")
            yield resubmitting(lab, Path(scratch))
            lab.clear()
            lab.cli("drain", "--undo")
            yield large_snapshot(lab, Path(scratch))
