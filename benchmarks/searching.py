"""A search over 100,000 ended jobs, which are copies of a real one's record with other values."""

import json
import random
import sqlite3
import statistics
import threading
from collections.abc import Iterator
from contextlib import closing

from benchmarks.measuring import Figure, medians, new_lab, ratio, seconds
from tests.lab import Lab

JOBS = 100_000
SEARCH = "--where", "params.lr < 0.01 and metrics.accuracy > 0.5", "--sort", "metrics.loss"
_COPY = """
    INSERT INTO jobs (id, state, queue, user, record)
    SELECT :id, state, queue, user, json_set(
        record, '$.manifest.id', :id,
        '$.manifest.params', json(:params), '$.manifest.metrics', json(:metrics)
    ) FROM jobs WHERE arrival = 1
"""


def fill(lab: Lab, numbers: range = range(JOBS)) -> None:
    chance = random.Random(0)
    rows = (
        {
            "id": f"{number:012x}",
            "params": json.dumps({"lr": 10 ** chance.uniform(-4, 0), "seed": number, "net": "mlp"}),
            "metrics": json.dumps({"loss": chance.random(), "accuracy": chance.random()}),
        }
        for number in numbers
    )
    with closing(sqlite3.connect(lab.home.ledger)) as db, db:
        db.executemany(_COPY, rows)


def measure() -> Iterator[Figure]:
    with new_lab() as lab:
        job = lab.run("true")
        lab.cli("down")
        fill(lab)
        lab.up("--cpus", 2)
        assert len(lab.cli("ls", *SEARCH).stdout.splitlines()) == 51
        search, plain = medians(11, lambda: lab.cli("ls", *SEARCH), lambda: lab.cli("ls"))
        yield ratio("`ls --where --sort`, over a plain `ls`", search, plain, at_most=2)

        def requests() -> list[float]:
            return [1000 * seconds(job.manifest) for _ in range(1000)]

        def keep_searching() -> None:
            while not done.is_set():
                lab.client.jobs(where=SEARCH[1], sort=SEARCH[3], limit=50)

        quiet, done = requests(), threading.Event()
        (searcher := threading.Thread(target=keep_searching)).start()
        busy = requests()
        done.set()
        searcher.join()
    what = "another request during constant searches, over none"
    yield ratio(f"{what}: median", *map(statistics.median, (busy, quiet)), "ms", at_most=2)
    yield ratio(f"{what}: slowest of 1,000", max(busy), max(quiet), "ms")
