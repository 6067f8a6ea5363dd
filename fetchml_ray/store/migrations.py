"""The ledger's schema. Its version is SQLite's `user_version`: the number of steps applied.

A released step never changes. A new one goes at the end.
"""

import sqlite3

from fetchml_ray.model.errors import Refused

STEPS = [
    """
    CREATE TABLE jobs (
        arrival INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL,
        queue TEXT NOT NULL,
        user TEXT NOT NULL,
        sweep TEXT,
        owed INTEGER NOT NULL DEFAULT 0,
        record TEXT NOT NULL
    );
    CREATE TABLE sweeps (
        arrival INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        key TEXT NOT NULL UNIQUE,
        state TEXT NOT NULL,
        owed INTEGER NOT NULL DEFAULT 0,
        record TEXT NOT NULL
    );
    CREATE INDEX jobs_by_sweep ON jobs (sweep, arrival) WHERE sweep IS NOT NULL;
    CREATE INDEX jobs_owed ON jobs (arrival) WHERE owed;
    CREATE INDEX jobs_by_state ON jobs (state, arrival);
    CREATE INDEX jobs_by_queue ON jobs (queue, arrival);
    CREATE INDEX jobs_by_user ON jobs (user, arrival);
    CREATE TABLE submissions (key TEXT PRIMARY KEY, ids TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    """,
]


def migrate(connection: sqlite3.Connection) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(STEPS):
        raise Refused(
            f"the ledger has format {version}, and this fetchml reads up to {len(STEPS)}; "
            "upgrade fetchml, or set FETCH_ML_HOME to another home"
        )
    for number, step in enumerate(STEPS[version:], version + 1):
        connection.executescript(f"BEGIN; {step}; PRAGMA user_version = {number}; COMMIT;")
