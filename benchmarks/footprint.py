"""What fetchml's own processes cost, beside a job and when idle."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import Figure, growth, medians, new_lab, ratio
from benchmarks.peers import bare_podman
from fetchml_ray.system.units import MB
from tests.lab import Lab, command_of, processes_of

FLOOD = "yes 'epoch 1  loss: 0.123456  accuracy: 0.987654' | head -c 1G"


def percent_of_core(process: psutil.Process, seconds: float = 20) -> float:
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return 100 * (sum(process.cpu_times()[:2]) - before) / seconds


def flood(lab: Lab) -> None:
    job = lab.run(FLOOD, runtime="podman")
    Path(job.manifest().run_dir, "logs/attempt-1.log").unlink()


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        bare, file = bare_podman(lab, "sh", "-c", FLOOD), lab.folder / "bare.log"

        def redirected() -> None:
            with file.open("wb") as stream:
                subprocess.run(bare, stdout=stream, check=True)
            file.unlink()

        yield ratio(
            "printing 1 GB, time over `podman run > file`",
            *medians(3, lambda: flood(lab), redirected),
            at_most=1.5,
        )

        driver = psutil.Process(lab.client.status()["driver_pid"])
        job = lab.hold(FLOOD, runtime="podman")
        supervisor = psutil.Process(job.manifest().attempts[0].supervisor_pid)
        (keeper,) = [p for p in processes_of(job.id) if "runner.keeper" in command_of(p)]
        busy = percent_of_core(supervisor)
        yield Figure("% of a core for a supervisor, sampling usage included", busy, at_most=2)
        sizes = [process.memory_full_info().pss / MB for process in (supervisor, keeper)]
        yield Figure(
            "MB (PSS) of supervisor and keeper",
            sum(sizes),
            "{:.0f} and {:.0f}".format(*sizes),
            at_most=70,
        )
        yield Figure("% of a core for the driver, with one job running", percent_of_core(driver))
        added = growth([supervisor, driver], lambda: lab.succeeded(lab.release(job)))
        yield Figure("MB added to supervisor and driver by 1 GB of output", sum(added), at_most=50)
        yield Figure("% of a core for an idle driver", percent_of_core(driver, 30), at_most=1)
        (agent,) = [p for p in lab.ray_processes() if command_of(p).startswith("ray::Agent")]
        size = f"{agent.memory_full_info().pss / MB:.0f} MB (PSS)"
        yield Figure("% of a core for the head's idle agent", percent_of_core(agent), size)

        lab.run("true", tracking={"mlflow": True})
        times = medians(
            9, lambda: lab.run("true", tracking={"mlflow": True}), lambda: lab.run("true")
        )
        yield ratio("a trivial job with MLflow over one without", *times, at_most=1.25)
