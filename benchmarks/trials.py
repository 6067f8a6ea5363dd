"""100 trivial container trials on 2 slots, against Ray Tune and xargs."""

from collections.abc import Iterator

from benchmarks.measuring import Figure, new_lab, ratio, seconds
from benchmarks.peers import bare_podman, tune_seconds, with_xargs

COUNT = 100


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        spec, bare = lab.spec(["true", "{n}"], runtime="podman"), bare_podman(lab, "true")

        def sweep(reuse: bool) -> None:
            assert (
                lab.client.sweep(spec, {"n": range(COUNT)}, reuse_supervisors=reuse).wait()
                == "succeeded"
            )

        reusing = COUNT / seconds(lambda: sweep(True))
        xargs = COUNT / seconds(lambda: with_xargs(bare, COUNT))
        yield ratio(
            "reuse_supervisors, rate over `xargs -P2 podman run`",
            reusing,
            xargs,
            "trials/s",
            at_least=0.7,
        )
        tune = COUNT / tune_seconds(lab, bare, COUNT, reuse=True)
        yield ratio(
            "reuse_supervisors, rate over Tune with reuse_actors",
            reusing,
            tune,
            "trials/s",
            at_least=1,
        )
        ours, tune = (
            COUNT / seconds(lambda: sweep(False)),
            COUNT / tune_seconds(lab, bare, COUNT, reuse=False),
        )
        yield ratio(
            "by default, rate over Tune with a new actor for each",
            ours,
            tune,
            "trials/s",
            at_least=2,
        )
