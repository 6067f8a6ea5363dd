"""The SQLite file that holds every job. What it has committed survives any crash."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fetchml_ray.model.errors import Refused, unknown
from fetchml_ray.model.states import State, is_sweep
from fetchml_ray.store.migrations import migrate
from fetchml_ray.store.record import Record, Row
from fetchml_ray.store.sweeps import SweepRecord, SweepTable
from fetchml_ray.system.units import MB

WORKSPACES = "workspaces"
_JOURNAL_ROOM = 16 * MB


class Ledger:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        # The default of 2 MB would write the pages of a large submission several times over.
        self._db.execute("PRAGMA cache_size = -16384")
        migrate(self._db)
        self.sweeps = SweepTable(self._db)
        _reserve(path.with_name(f"{path.name}-wal"))

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Nested ones join the outermost. Never await inside one."""
        if self._db.in_transaction:
            yield
            return
        self._db.execute("BEGIN")
        try:
            yield
            self._commit()
        finally:
            self._db.rollback()

    def _commit(self) -> None:
        self._db.commit()

    def add(self, row: Row) -> int:
        """Returns the job's number in order of arrival."""
        query = "INSERT INTO jobs (id, state, queue, user, sweep, record) VALUES (?, ?, ?, ?, ?, ?)"
        return self._db.execute(query, row).lastrowid or 0

    def get(self, id: str) -> Record:
        return Record.model_validate_json(self._text(id))

    def _text(self, id: str) -> str:
        row = self._db.execute("SELECT record FROM jobs WHERE id = ?", (id,)).fetchone()
        if row is None:
            raise unknown(id)
        return str(row[0])

    @contextmanager
    def edit(self, id: str) -> Iterator[Record]:
        """An edit that changes nothing writes nothing."""
        with self.transaction():
            record = Record.model_validate_json(before := self._text(id))
            yield record
            if (text := record.model_dump_json()) != before:
                self._db.execute(
                    "UPDATE jobs SET state = ?, owed = ?, record = ? WHERE id = ?",
                    (record.manifest.state.value, record.owed, text, id),
                )

    @contextmanager
    def edit_sweep(self, id: str) -> Iterator[SweepRecord]:
        with self.transaction():
            sweep = self.sweeps.get(id)
            yield sweep
            self.sweeps.save(sweep)

    def remove(self, id: str) -> None:
        self._db.execute(f"DELETE FROM {_table(id)} WHERE id = ?", (id,))

    def needed_jobs(self) -> dict[str, str]:
        """Jobs whose files or outcome are still to be used, and by what."""
        query = """
            SELECT jobs.id, value FROM jobs, json_each(record, '$.manifest.spec.after')
            WHERE state IN ('queued', 'running')
            UNION ALL SELECT id, json_extract(record, '$.manifest.resumed_from') FROM jobs
            WHERE state IN ('queued', 'running')
        """
        needed = {other: f"job {id}" for id, other in self._db.execute(query) if other}
        for id in self.sweeps.ids(running=True):
            after = self.sweeps.get(id).manifest.spec.get("after", ())
            needed |= dict.fromkeys([*self.sweeps.jobs(id), *after], f"sweep {id}")
        for name, workspace in (self.note(WORKSPACES) or {}).items():
            needed |= dict.fromkeys(workspace["jobs"], f"the Jupyter workspace {name}")
        return needed

    def content_in_use(self) -> tuple[set[str], set[str]]:
        """The trees and the locks of all kept jobs."""
        query = """
            SELECT DISTINCT json_extract(
                record, '$.manifest.code.tree', '$.manifest.snapshot.id', '$.manifest.environment.lock'
            ) FROM (SELECT record FROM jobs UNION ALL SELECT json_extract(record, '$.template') FROM sweeps)
        """
        rows = [json.loads(row) for (row,) in self._db.execute(query)]
        recent = "SELECT json_extract(value, '$.lock') FROM notes WHERE name LIKE 'lock %'"
        locks = {row[2] for row in rows} | {lock for (lock,) in self._db.execute(recent)}
        return {tree for row in rows for tree in row[:2] if tree}, locks

    def state(self, id: str) -> State | None:
        row = self._db.execute(f"SELECT state FROM {_table(id)} WHERE id = ?", (id,)).fetchone()
        return State(row[0]) if row else None

    def resolve(self, prefix: str) -> str:
        """The one id that starts this way."""
        rows = self._db.execute(
            f"SELECT id FROM {_table(prefix)} WHERE id >= ? AND id < ? LIMIT 6",
            (prefix, prefix + "~"),
        ).fetchall()
        if not rows or not prefix:
            raise unknown(prefix)
        if len(rows) > 1:
            some = ", ".join(id for (id,) in rows[:5])
            raise Refused(f"{prefix!r} fits several ids ({some}); give more of the id")
        return str(rows[0][0])

    def one_job(self, prefix: str) -> str:
        """The job, or a sweep's best trial."""
        id = self.resolve(prefix)
        return self.sweeps.best(id) if is_sweep(id) else id

    def unfinished(self) -> Iterator[tuple[int, Record]]:
        query = "SELECT arrival, id FROM jobs WHERE state IN ('queued', 'running') ORDER BY arrival"
        for arrival, id in self._db.execute(query).fetchall():
            yield arrival, self.get(id)

    def owed(self) -> list[str]:
        return [id for (id,) in self._db.execute("SELECT id FROM jobs WHERE owed")]

    def uncollected(self) -> set[str]:
        """The attempts, as `job.number`, whose folders on their nodes are still needed."""
        ids = [id for (id,) in self._db.execute("SELECT id FROM jobs WHERE state = 'running'")]
        return {f"{id}.{len(self.get(id).manifest.attempts)}" for id in ids + self.owed()}

    def newest(
        self,
        limit: int,
        before: str | None = None,
        states: Sequence[State] = (),
        **equal: str | None,
    ) -> list[Record]:
        """A page of jobs, newest first. `equal` names columns, such as queue and user."""
        where = {f"{column} = ?": value for column, value in equal.items() if value is not None}
        if before:
            where["arrival < (SELECT arrival FROM jobs WHERE id = ?)"] = before
        # One query for each state can stop at the limit, where `IN` would sort them all.
        filters = [{**where, "state = ?": state.value} for state in set(states)] or [where]
        rows: list[tuple[int, str]] = []
        for tests in filters:
            rows += self._db.execute(
                f"SELECT arrival, record FROM jobs WHERE {' AND '.join(tests) or 1} "
                "ORDER BY arrival DESC LIMIT ?",
                (*tests.values(), limit),
            )
        return [Record.model_validate_json(text) for _, text in sorted(rows, reverse=True)[:limit]]

    def counts(self) -> dict[str, int]:
        found = dict(self._db.execute("SELECT state, count(*) FROM jobs GROUP BY state"))
        return {state.value: found.get(state.value, 0) for state in State}

    def submission(self, key: str) -> list[str] | None:
        row = self._db.execute("SELECT ids FROM submissions WHERE key = ?", (key,)).fetchone()
        ids = list(json.loads(row[0])) if row else None
        # Once its jobs are removed, the key is free again.
        return ids if ids and any(map(self.state, ids)) else None

    def add_submission(self, key: str, ids: list[str]) -> None:
        self._db.execute("REPLACE INTO submissions VALUES (?, ?)", (key, json.dumps(ids)))

    def note(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set_note(self, name: str, value: Any) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", (name, json.dumps(value)))


def _reserve(journal: Path) -> None:
    """Takes the journal's room now, so that accepted jobs can be finalized on a full disk.

    SQLite writes over the file from its start, and ignores what follows its last commit.
    """
    with suppress(OSError), journal.open("r+b") as stream:
        stream.write(bytes(max(0, _JOURNAL_ROOM - stream.seek(0, os.SEEK_END))))


def _table(id: str) -> str:
    return "sweeps" if is_sweep(id) else "jobs"
