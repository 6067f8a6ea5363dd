"""How fast jobs are accepted. Neither side may start them, so that both have the cores to themselves."""

from collections.abc import Iterator

from benchmarks.measuring import Figure, medians, new_lab, ratio
from benchmarks.peers import RayJobs

OURS, THEIRS = 10_000, 100


def measure() -> Iterator[Figure]:
    with new_lab(cpus=1) as lab:
        peer = RayJobs(lab)
        lab.hold()
        alike = [lab.spec(["echo", "{n}"], params={"n": n}) for n in range(OURS)]
        unlike = [spec.model_copy(update={"name": f"job{n}"}) for n, spec in enumerate(alike)]
        fast, slow, theirs = medians(
            3,
            lambda: lab.client.submit_many(alike),
            lambda: lab.client.submit_many(unlike),
            lambda: [peer.submit(["true"]) for _ in range(THEIRS)],
        )
        lab.cli("down", "--force")
    rate = THEIRS / theirs
    yield ratio(
        "jobs that differ in parameters, rate over Ray Jobs'",
        OURS / fast,
        rate,
        "jobs/s",
        at_least=100,
    )
    yield ratio("jobs that differ in other keys too", OURS / slow, rate, "jobs/s", at_least=100)
