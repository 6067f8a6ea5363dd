"""Starting, running and listing trivial jobs, against Ray Jobs and bare podman."""

import statistics
import subprocess
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.measuring import Figure, medians, new_lab, ratio
from benchmarks.peers import RayJobs, bare_podman
from tests.lab import BIN, Lab


def phases(lab: Lab) -> str:
    rows = []
    for job in lab.client.jobs(limit=9):
        own = job.manifest()
        attempt = own.attempts[0]
        times = [
            own.submitted_at,
            attempt.placed_at,
            attempt.started_at,
            attempt.finished_at,
            own.finished_at,
        ]
        rows.append(
            [(end - start).total_seconds() for start, end in pairwise(times) if start and end]
        )
    names = ("preparing", "Ray starting the supervisor", "keeper and container", "finalizing")
    return ", ".join(
        f"{name} {statistics.median(column):.2f} s"
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    )


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        spec = lab.spec(["true"], runtime="podman")
        bare = bare_podman(lab, "true")
        peer = RayJobs(lab)
        ours, theirs, floor = medians(
            9,
            lambda: lab.succeeded(lab.client.submit(spec)),
            lambda: peer.wait(peer.submit(bare)),
            lambda: subprocess.run(bare, check=True),
        )
        yield ratio("one trivial job, time over Ray Jobs'", ours, theirs, at_most=0.6)
        yield Figure(
            "the same over bare `podman run`",
            ours / floor,
            f"{floor:.2f} s; ours goes to {phases(lab)}",
        )

        ours, theirs = medians(
            3,
            lambda: list(map(lab.succeeded, lab.client.submit_many([spec] * 60))),
            lambda: peer.wait(*[peer.submit(bare) for _ in range(60)]),
        )
        yield ratio(
            "60 jobs on 2 slots, rate over Ray Jobs'",
            60 / ours,
            60 / theirs,
            "jobs/s",
            at_least=1.7,
        )

        dashboard = {"RAY_ADDRESS": lab.client.status()["dashboard_url"]}
        ours, theirs = medians(
            9,
            lambda: lab.cli("ls"),
            lambda: lab.cli("job", "list", program=BIN / "ray", variables=dashboard),
        )
        yield ratio("`fetchml ls` over `ray job list`", ours, theirs, at_most=0.3)
