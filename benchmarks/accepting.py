"""How fast jobs are accepted. Neither side may start them, so that both have the cores to themselves."""

from collections.abc import Iterator
from functools import partial

from benchmarks.measuring import Figure, medians, new_lab, ratio
from benchmarks.peers import RayJobs

OURS, THEIRS = 10_000, 100


def measure() -> Iterator[Figure]:
    with new_lab(cpus=1) as lab:
        peer = RayJobs(lab)
        lab.hold()
        alike = [lab.spec(["echo", "{n}"], params={"n": n}) for n in range(OURS)]
        mixed = [
            lab.spec(
                ["python", "train.py", f"--lr={n / OURS}", "--seed={seed}"],
                name=f"job{n}",
                params={"seed": n % 7},
                env={"RUN": n},
                priority=n % 3,
                resources={"memory": f"{1 + n % 4}GB"},
            )
            for n in range(OURS)
        ]
        apart = [lab.spec(["echo", "{n}"], params={"n": n}, timeout=n + 1) for n in range(OURS)]
        *ours, theirs = medians(
            3,
            *(partial(lab.client.submit_many, specs) for specs in (alike, mixed, apart)),
            lambda: [peer.submit(["true"]) for _ in range(THEIRS)],
        )
        lab.cli("down", "--force")
    cases = {
        "jobs that differ in parameters, rate over Ray Jobs'": {"at_least": 100},
        "in name, command and variables too, of 12 priorities and sizes": {"at_least": 100},
        "the worst case, each with a timeout of its own": {},
    }
    for (what, target), took in zip(cases.items(), ours, strict=True):
        yield ratio(what, OURS / took, THEIRS / theirs, "jobs/s", **target)
