"""A job that a driver of 4f9fc53 left halfway gets the phase that it was in."""

import json
import sqlite3
from contextlib import closing

import pytest

from fetchml_ray.store.ledger import Ledger
from fetchml_ray.store.runs import RunFolders
from tests.compatibility import old_home

LAUNCH = '{"runtime": "podman"}'
SLOT = [10_000, 0, [1], 5_000]


@pytest.mark.parametrize(
    ("state", "fields", "phase"),
    [
        ("queued", {"collected": 1}, "waiting"),
        ("queued", {"collected": 0}, "starting"),
        ("running", {"collected": 0, "slot": SLOT, "launch": LAUNCH}, "running"),
        ("running", {"collected": 0, "verdict": {"state": "succeeded"}}, "finalizing"),
        ("succeeded", {"owed": True, "recollect": True}, "done"),
    ],
)
def test_each_state_of_format_1_has_its_phase(tmp_path, state, fields, phase):
    old_home.restore("4f9fc53", tmp_path)
    path, owed = tmp_path / "home/ledger.sqlite", fields.get("owed", False)
    with closing(sqlite3.connect(path)) as db, db:
        id, text = db.execute("SELECT id, record FROM jobs WHERE arrival = 1").fetchone()
        row = json.loads(text) | fields
        row["manifest"]["state"] = state
        query = "UPDATE jobs SET state = ?, owed = ?, record = ? WHERE id = ?"
        db.execute(query, (state, owed, json.dumps(row), id))
    with closing(Ledger(path, RunFolders(tmp_path / "home/runs"))) as ledger:
        record = ledger.get(id)
        assert (record.phase, record.cleanup_pending) == (phase, owed)
        assert ledger.cleanup_pending() == [id] * owed
        assert ledger.damaged.problems() == {}
    running = [(task.slot, task.launch) for task in record.running]
    assert running == [((10_000, 0, (1,), 5_000), LAUNCH)] * (phase == "running")
    (attempt,) = record.manifest.attempts
    assert [(task.rank, task.node_id) for task in attempt.tasks] == [(0, attempt.node_id)]
