"""A job on two nodes beside one on a single node, and how soon a failure reaches the other rank."""

import statistics
from collections.abc import Iterator

from benchmarks.measuring import Figure, medians, new_lab, ratio
from tests.lab import Lab, python, until

ROUNDS = 9
FAIL = """
    import os, signal, time
    def leave(*_):
        print(time.time())
        os._exit(1)
    signal.signal(signal.SIGTERM, leave)
    print("waiting")
    while not os.path.exists("/tmp/go"):
        time.sleep(0.01)
    leave()
"""


def signal_delay(lab: Lab) -> float:
    job = lab.printed(lab.submit(python(FAIL), nodes=2, runtime="podman"), "waiting", 2)
    lab.release(job).wait()
    died, signalled = (float(job.logs(rank=rank).split()[-1]) for rank in (0, 1))
    return signalled - died


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        worker = Lab(lab.folder / "worker", {"RAY_AUTH_TOKEN_PATH": str(lab.folder / "ray-token")})
        try:
            worker.up("--join", lab.client.status()["ray_address"], "--cpus", 2)
            until(lambda: len(lab.client.status()["nodes"]) == 2)
            two, one = medians(
                ROUNDS,
                lambda: lab.run(["true"], runtime="podman", nodes=2),
                lambda: lab.run(["true"], runtime="podman"),
            )
            yield ratio("a trivial job on two nodes, time over one on one", two, one, at_most=1.5)
            delays = [signal_delay(lab) for _ in range(ROUNDS)]
            typical = f"the slowest of {ROUNDS}; the median is {statistics.median(delays):.2f}"
            yield Figure(
                "seconds from a rank's death to the other's signal", max(delays), typical, at_most=2
            )
        finally:
            worker.cli("down", "--force")
