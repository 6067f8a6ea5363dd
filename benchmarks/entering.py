"""`fetchml exec`, beside the two things that it has to do."""

import subprocess
from collections.abc import Iterator

from benchmarks.measuring import Figure, medians, new_lab, ratio
from tests.lab import containers_of


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        job = lab.hold(runtime="podman")
        (container,) = containers_of(job.id)
        ours, listing, podman = medians(
            15,
            lambda: lab.cli("exec", job.id, "--", "true"),
            lambda: lab.cli("ls"),
            lambda: subprocess.run(["podman", "exec", container, "true"], check=True),
        )
    yield ratio("`exec -- true`, over `ls` plus `podman exec`", ours, listing + podman, at_most=2)
