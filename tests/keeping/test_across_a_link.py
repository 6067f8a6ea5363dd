"""A real head and worker in two network namespaces, with a slow or cut link between them."""

import time

import pytest

from tests.hosts import WORKER
from tests.lab import python, until

pytestmark = pytest.mark.slow

CHECKPOINTS = """
    import os, sys, threading, time
    os.chdir(os.environ["FETCH_ML_RESULTS_DIR"])
    if os.environ["FETCH_ML_ATTEMPT"] != "1":
        data = open("last.pt", "rb").read()
        sys.exit(data != data[:8] * 40_000)

    def rows():
        with open("steps.csv", "w", buffering=1) as log:
            for step in range(10**9):
                print(step, file=log)
                time.sleep(0.01)

    def in_place():
        for step in range(10**9):
            with open("last.pt", "wb", buffering=0) as file:
                for _ in range(40):
                    file.write(b"%08d" % step * 1000)
                    time.sleep(0.05)
            time.sleep(3.5)

    for work in (rows, in_place):
        threading.Thread(target=work).start()
    for step in range(10**9):
        open("../big", "wb").write(b"%08d" % step * 5_000_000)
        os.replace("../big", f"big-{step}.pt")
        if step:
            os.remove(f"big-{step - 1}.pt")
        time.sleep(2)
"""


@pytest.fixture
def pair(hosts):
    hosts.start(sync_interval=2).network.slow_down("100mbit")
    return hosts


def lose_the_worker(pair):
    pair.network.cut()
    pair.power_off(WORKER)


def bring_it_back(pair):
    pair.network.mend()
    pair.worker.cli("-c", f"{pair.join_command} --cpus 2", program="sh")


def test_a_model_outlasts_a_cut_during_its_last_copy(pair):
    pair.head.home.settings.write_text("sync_interval: 1h")
    job = pair.submit(
        ["sh", "-c", 'head -c 100000000 /dev/urandom > "$FETCH_ML_RESULTS_DIR/model"']
    )
    reader = pair.submit(
        ["sh", "-c", "wc -c < $FETCH_ML_SNAPSHOT_DIR/model"], "--snapshot", f"job:{job}"
    )
    run = pair.head.home.runs / job
    until(lambda: any(run.glob(".arriving/*")))
    lose_the_worker(pair)
    until(lambda: pair.show(job)["node_unreachable"])
    waiting = pair.show(job)
    assert (waiting["state"], pair.show(reader)["state"]) == ("running", "queued")
    assert "does not answer" in waiting["message"]
    assert "results are hashed when it ends" in pair.head.cli("verify", job, code=2).stderr
    bring_it_back(pair)
    pair.head.cli("wait", job, reader)
    pair.head.cli("verify", job)
    assert pair.head.cli("logs", reader).stdout == "100000000\n"
    until(lambda: not any(pair.worker.home.node.glob("*/attempts/*")))


def test_whole_checkpoints_and_a_growing_log_arrive_over_a_slow_link(pair):
    job = pair.submit(python(CHECKPOINTS))
    results, seen, rows = pair.head.home.runs / job / "results", set(), set()

    def several_versions_have_arrived():
        time.sleep(0.1)
        large = list(results.glob("big-*.pt"))
        assert len(large) <= 3
        for file in (*large, results / "last.pt", results / "steps.csv"):
            try:
                data = file.read_bytes()
            except FileNotFoundError:
                continue
            if file.suffix == ".csv":
                assert data.split()[:-1] == [b"%d" % step for step in range(len(data.split()) - 1)]
                rows.add(len(data))
            else:
                assert data == data[:8] * (5_000_000 if file in large else 40_000)
                seen.add((file in large, data[:8]))
        return len(rows) > 2 and all(
            sum(kind == each for each, _ in seen) > 1 for kind in (True, False)
        )

    until(several_versions_have_arrived, 150, lambda: (seen, pair.show(job)["sync"]))
    assert "last sync" in pair.head.cli("show", job).stdout
    lose_the_worker(pair)
    bring_it_back(pair)
    pair.head.cli("wait", job)
    # Nothing shows whether the last.pt on the node's disk is whole, so an attempt may try that first.
    counted = [each["reason"] for each in pair.show(job)["attempts"] if not each["went_back"]]
    assert counted == ["node_lost", None]
