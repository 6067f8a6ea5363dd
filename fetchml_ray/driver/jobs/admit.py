"""Accepting a submission whole, or refusing it whole."""

import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyio.to_thread import run_sync

from fetchml_ray.driver.data.content import ContentStore
from fetchml_ray.driver.engine import Engine
from fetchml_ray.driver.jobs.for_scheduler import shape_of, submitted, submitted_alike
from fetchml_ray.driver.jobs.preview import preview
from fetchml_ray.driver.jobs.transitions import Transitions
from fetchml_ray.driver.jobs.validate import Validator
from fetchml_ray.driver.jobs.variants import variant_fields
from fetchml_ray.driver.log import about
from fetchml_ray.driver.nodes.feasibility import Feasibility
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.secrets import secrets_of
from fetchml_ray.model.settings import Settings
from fetchml_ray.model.spec.contradictions import checked
from fetchml_ray.model.spec.job import JUPYTER_TOKEN
from fetchml_ray.protocol.submission import MAX_STORED_PER_SUBMISSION, Entry, Submission
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.store.record import Record, Row
from fetchml_ray.store.secrets import Secrets
from fetchml_ray.system.units import counted, format_size


@dataclass(frozen=True)
class Admission:
    runs: Path
    ledger: Ledger
    engine: Engine
    transitions: Transitions
    content: ContentStore
    secrets: Secrets
    feasibility: Feasibility
    settings: Callable[[], Settings]

    async def submit(
        self, submission: Submission, along: Callable[[list[str]], None] = lambda _: None
    ) -> list[str]:
        """Queues the jobs and returns their ids. What `along` stores is committed with them."""
        user, key = submission.user, submission.key
        if (ids := self.ledger.submission(user, key)) is not None:
            return ids
        self.content.require_room()
        async with self.checked(submission) as records:
            jobs = await run_sync(_rows, self.runs, submission, records)
            # The same request may have arrived a second time meanwhile.
            if (ids := self.ledger.submission(user, key)) is not None:
                return ids
            ids = [row.id for _, row in jobs]
            try:
                self._store(submission, records, jobs, along)
            except Exception:
                for id in ids:
                    self.secrets.drop(id)
                raise
        about(next(iter(ids), None)).info("submitted: %s by %s", counted(len(ids), "job"), user)
        return ids

    async def plan(self, submission: Submission) -> list[dict[str, Any]]:
        """The launches that the jobs would get. Nothing is queued."""
        async with self.checked(submission) as records:
            nodes = self.feasibility.known_nodes()
            return [preview(record, nodes, self.settings()) for record in records]

    @asynccontextmanager
    async def checked(self, submission: Submission) -> AsyncIterator[list[Record]]:
        """A record for each entry, or a refusal. Their content is safe from `gc` during the block."""
        self.engine.require_serving()
        trees = {tree for entry in submission.entries for tree in self._trees_of(entry) if tree}
        async with self.content.lease(trees):
            validator = Validator(self.content.blobs, self.runs, self.settings(), submission)
            records = await run_sync(validator.records)
            for manifest in (record.manifest for record in records):
                await self.feasibility.name_nodes(manifest.spec)
            await self.feasibility.check(set(map(shape_of, records)))
            for entry, record in zip(submission.entries, records, strict=True):
                self._resolve_other_jobs(entry, record.manifest)
            yield records
        self.content.end_uploads(trees)

    def _trees_of(self, entry: Entry) -> tuple[str | None, ...]:
        named = entry.spec.snapshot.id if entry.spec.snapshot else None
        repository = entry.git.repository if entry.git else None
        return entry.tree, entry.snapshot, repository, named and self.content.blobs.complete(named)

    def _resolve_other_jobs(self, entry: Entry, manifest: Manifest) -> None:
        after = entry.spec.after
        if (snapshot := manifest.snapshot) and snapshot.job and not snapshot.id:
            snapshot.job = self.ledger.resolve(snapshot.job)
            after = [*after, snapshot.job]
        if after:
            manifest.spec["after"] = list(dict.fromkeys(map(self.ledger.resolve, after)))
        if entry.rerun_of:
            _inherit(manifest, self.ledger.get(entry.rerun_of).manifest, entry)

    def _store(
        self,
        submission: Submission,
        records: list[Record],
        jobs: list[tuple[int, Row]],
        along: Callable[[list[str]], None],
    ) -> None:
        ids = [row.id for _, row in jobs]
        with self.engine.deciding() as decision:
            # A job that these need may have been removed since they were checked.
            for manifest in (record.manifest for record in records):
                for other in filter(None, [*manifest.spec.get("after", ()), manifest.resumed_from]):
                    self.ledger.resolve(other)
            self._store_secrets(submission, jobs)
            firsts = [submitted(self.ledger, 0, record) for record in records]
            arrivals = self.transitions.submitted([row for _, row in jobs])
            for (at, row), arrival in zip(jobs, arrivals, strict=True):
                decision.events.append(submitted_alike(firsts[at], row.id, arrival))
            self.ledger.add_submission(submission.user, submission.key, ids)
            along(ids)

    def _store_secrets(self, submission: Submission, jobs: list[tuple[int, Row]]) -> None:
        names = [tuple(entry.spec.all_secrets) for entry in submission.entries]
        alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for at, row in jobs:
            if submission.entries[at].spec.jupyter:
                token = {JUPYTER_TOKEN: os.urandom(24).hex()}
                self.secrets.put(row.id, secrets_of(names[at], submission.secrets) | token)
            else:
                alike[names[at]].append(row.id)
        for wanted, (first, *others) in alike.items():
            self.secrets.put(first, secrets_of(wanted, submission.secrets))
            self.secrets.share(first, others)


def _rows(runs: Path, submission: Submission, records: list[Record]) -> list[tuple[int, Row]]:
    """Each job's row in order, with the position of its entry."""
    rows, size = [], 0
    makers: dict[int, Callable[[dict[str, Any]], Row]] = {}
    unused = dict(enumerate(records))
    for at, keys in submission.each_job():
        if not keys and at in unused:
            row = unused.pop(at).row()
        else:
            spec = checked(submission.entries[at].spec.model_copy(update=keys))
            fields = variant_fields(runs, records[at], spec)
            if at not in makers:
                makers[at] = records[at].row_maker(set(fields))
            row = makers[at](fields)
        if (size := size + len(row.record)) > MAX_STORED_PER_SUBMISSION:
            raise Refused(
                f"the jobs' records are over {format_size(MAX_STORED_PER_SUBMISSION)} together; "
                "submit them in parts"
            )
        rows.append((at, row))
    return rows


def _inherit(new: Manifest, old: Manifest, entry: Entry) -> None:
    """A rerun gets the very image and packages, unless it asks for others."""
    new.rerun_of = old.id
    if new.code.tree == old.code.tree:
        new.code = old.code
    same_image = (new.image and new.image.reference) == (old.image and old.image.reference)
    if same_image:
        new.image = old.image
    # A later release may choose or hash its files otherwise, so the job's own keys are compared.
    same_keys = new.code.tree == old.code.tree and all(
        new.spec.get(key) == old.spec.get(key)
        for key in ("environment", "workdir", "notebook", "jupyter")
    )
    scripts = [
        each.environment.file if each.environment.kind == "script" else None for each in (new, old)
    ]
    same_script = scripts[0] == scripts[1] or new.spec.get("command") == old.spec.get("command")
    if same_image and same_keys and same_script:
        new.environment = old.environment.model_copy(
            update={"key": None, "image": None, "packages": {}}
        )
    elif same_image and new.environment.inputs == old.environment.inputs:
        new.environment.lock = old.environment.lock
    if entry.resume:
        if not old.state.final:
            raise Refused(
                f"job {old.id} is {old.state}; cancel it or let it end before resuming it"
            )
        new.resumed_from = old.id if old.attempts else old.resumed_from
