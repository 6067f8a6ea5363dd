"""Trivial container jobs, against a tuned Slurm and bare podman. It needs root."""

import random
import statistics
import subprocess
import time
from collections.abc import Iterator

from benchmarks.jobs import phases
from benchmarks.measuring import Figure, medians, new_lab, ratio, seconds
from benchmarks.peers import bare_podman, tuned_slurm, with_xargs

COUNT, ROUNDS = 30, 15


def measure() -> Iterator[Figure]:
    with new_lab() as lab, tuned_slurm() as slurm:
        spec, bare = lab.spec(["true"], runtime="podman"), bare_podman(lab, "true")
        works = (
            lambda: lab.succeeded(lab.client.submit(spec)),
            lambda: slurm.run(bare),
            lambda: subprocess.run(bare, check=True),
        )
        # Slurm starts batch jobs once a second, so its time depends on when a job is submitted.
        chance, first, following = random.Random(0), [], []
        for _ in range(ROUNDS):
            first.append([])
            following.append([])
            for work in works:
                time.sleep(chance.random())
                first[-1].append(seconds(work))
                following[-1].append(seconds(work))
        for when, rounds in (("right after another", following), ("at any moment", first)):
            ours, theirs, floor = map(statistics.median, zip(*rounds, strict=True))
            yield ratio(f"one trivial job {when}, time over Slurm's", ours, theirs, at_most=0.5)
            yield ratio("the same over bare `podman run`", ours, floor, at_most=2.5)
        yield Figure("the same in seconds", ours, phases(lab))

        ours, theirs, floor = (
            COUNT / each
            for each in medians(
                3,
                lambda: list(map(lab.succeeded, lab.client.submit_many([spec] * COUNT))),
                lambda: slurm.run(bare, COUNT),
                lambda: with_xargs(bare, COUNT),
            )
        )
        what = f"{COUNT} jobs on 2 slots, rate over"
        yield ratio(f"{what} Slurm's", ours, theirs, "jobs/s", at_least=1.5)
        yield ratio(f"{what} `xargs -P2 podman run`", ours, floor, "jobs/s")
