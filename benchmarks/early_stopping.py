"""ASHA against the full grid, on the digits example. Epochs are counted from the logs."""

import statistics
from collections.abc import Iterator

from benchmarks.measuring import Figure, new_lab
from fetchml_ray import JobSpec
from tests.lab import ROOT, Lab

GRID = {"lr": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1], "width": [16, 32, 64, 128]}


def search(lab: Lab, seed: int, rule: str | None) -> tuple[float, int]:
    spec = JobSpec.load(ROOT / "examples/digits", params={"epochs": 30, "seed": seed})
    sweep = lab.client.sweep(
        spec,
        GRID,
        metric="accuracy",
        mode="max",
        seed=seed,
        early_stopping=rule,
        reuse_supervisors=True,
    )
    assert sweep.wait() == "succeeded", sweep.message
    return sweep.best().metrics()["accuracy"] or 0, sum(
        job.logs().count("epoch ") for job in sweep.jobs()
    )


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        runs = [(search(lab, seed, None), search(lab, seed, "asha")) for seed in range(3)]
    gaps = [100 * (full[0] - early[0]) for full, early in runs]
    shares = [early[1] / full[1] for full, early in runs]
    for what, values, most in (
        ("points of accuracy lost", gaps, 1),
        ("share of the grid's epochs", shares, 0.5),
    ):
        yield Figure(
            what,
            statistics.mean(values),
            ", ".join(f"{value:.2f}" for value in values),
            at_most=most,
        )
