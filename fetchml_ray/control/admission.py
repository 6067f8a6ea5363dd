"""Accepting a submission whole, or refusing it whole."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fetchml_ray.control.context import Context
from fetchml_ray.control.disk import check_room
from fetchml_ray.control.drafting import Drafter
from fetchml_ray.control.feasibility import check_feasible
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.control.tickets import like, shape_of, submitted
from fetchml_ray.control.variants import variant_fields
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.secrets import secrets_of
from fetchml_ray.model.spec.contradictions import checked
from fetchml_ray.model.spec.job import JUPYTER_TOKEN
from fetchml_ray.protocol.submission import MAX_STORED_PER_SUBMISSION, Entry, Submission
from fetchml_ray.store.record import Record, Row
from fetchml_ray.system.units import format_size


async def submit(
    context: Context,
    nodes: Nodes,
    submission: Submission,
    along: Callable[[list[str]], None] = lambda _: None,
) -> list[str]:
    """`along` gets the new ids, and what it stores is committed with the jobs."""
    if (ids := context.ledger.submission(submission.key)) is not None:
        return ids
    check_room(context.home, context.settings)
    async with context.admitting.together():
        records = await admit(context, nodes, submission)
        jobs = await asyncio.to_thread(_rows, context, submission, records)
        # The same request may have arrived a second time meanwhile.
        if (ids := context.ledger.submission(submission.key)) is not None:
            return ids
        ids = [row.id for _, row in jobs]
        try:
            with context.deciding() as events:
                _store_secrets(context, submission, jobs)
                tickets = [submitted(context.ledger, 0, record) for record in records]
                events += [like(tickets[at], row.id, context.ledger.add(row)) for at, row in jobs]
                context.ledger.add_submission(submission.key, ids)
                along(ids)
        except Exception:
            for id in ids:
                context.secrets.drop(id)
            raise
    forget_uploads(context, submission)
    return ids


def _rows(context: Context, submission: Submission, records: list[Record]) -> list[tuple[int, Row]]:
    """Each job in order, with the position of its entry."""
    runs, rows, size = context.home.runs, [], 0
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


def _store_secrets(context: Context, submission: Submission, jobs: list[tuple[int, Row]]) -> None:
    names = [tuple(entry.spec.all_secrets) for entry in submission.entries]
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for at, row in jobs:
        if submission.entries[at].spec.jupyter:
            token = {JUPYTER_TOKEN: os.urandom(24).hex()}
            context.secrets.put(row.id, secrets_of(names[at], submission.secrets) | token)
        else:
            alike[names[at]].append(row.id)
    for wanted, (first, *others) in alike.items():
        context.secrets.put(first, secrets_of(wanted, submission.secrets))
        context.secrets.share(first, others)


def forget_uploads(context: Context, submission: Submission) -> None:
    for entry in submission.entries:
        for tree in (entry.tree, entry.snapshot):
            context.uploading.pop(tree or "", None)


async def admit(context: Context, nodes: Nodes, submission: Submission) -> list[Record]:
    drafter = Drafter(context.content, context.home.runs, context.settings, submission)
    records = await asyncio.to_thread(drafter.draft_all)
    await check_feasible(context, nodes, set(map(shape_of, records)))
    for entry, record in zip(submission.entries, records, strict=True):
        manifest, after = record.manifest, entry.spec.after
        if (snapshot := manifest.snapshot) and snapshot.job and not snapshot.id:
            snapshot.job = context.ledger.resolve(snapshot.job)
            after = [*after, snapshot.job]
        if after:
            manifest.spec["after"] = list(dict.fromkeys(map(context.ledger.resolve, after)))
        if entry.rerun_of:
            _inherit(manifest, context.ledger.get(entry.rerun_of).manifest, entry)
    return records


def _inherit(new: Manifest, old: Manifest, entry: Entry) -> None:
    """A rerun gets the very image and packages, unless it asks for others."""
    new.rerun_of = old.id
    if new.code.tree == old.code.tree:
        new.code = old.code
    same_image = (new.image and new.image.reference) == (old.image and old.image.reference)
    if same_image:
        new.image = old.image
    if same_image and new.environment.inputs == old.environment.inputs:
        new.environment.lock = old.environment.lock
    if entry.resume:
        if not old.state.final:
            raise Refused(
                f"job {old.id} is {old.state}; cancel it or let it end before resuming it"
            )
        new.resumed_from = old.id if old.attempts else old.resumed_from
