"""100 trivial container trials on 2 slots, against Ray Tune and xargs."""

import statistics
from collections.abc import Iterator

from benchmarks.measuring import Figure, new_lab, ratio, seconds
from benchmarks.peers import bare_podman, tune_seconds, with_xargs

COUNT, ROUNDS = 100, 3


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        spec, bare = lab.spec(["true", "{n}"], runtime="podman"), bare_podman(lab, "true")

        def sweep(reuse: bool) -> None:
            started = lab.client.sweep(spec, {"n": range(COUNT)}, reuse_supervisors=reuse)
            assert started.wait() == "succeeded"

        rounds = [
            (
                seconds(lambda: sweep(True)),
                seconds(lambda: with_xargs(bare, COUNT)),
                tune_seconds(lab, bare, COUNT, reuse=True),
                seconds(lambda: sweep(False)),
                tune_seconds(lab, bare, COUNT, reuse=False),
            )
            for _ in range(ROUNDS)
        ]
    reusing, xargs, tune_reusing, plain, tune = (
        COUNT / statistics.median(column) for column in zip(*rounds, strict=True)
    )
    for what, ours, theirs, least in (
        ("reuse_supervisors, rate over `xargs -P2 podman run`", reusing, xargs, 0.7),
        ("reuse_supervisors, rate over Tune with reuse_actors", reusing, tune_reusing, 1.15),
        ("by default, rate over Tune with a new actor for each", plain, tune, 2),
    ):
        yield ratio(what, ours, theirs, "trials/s", at_least=least)
