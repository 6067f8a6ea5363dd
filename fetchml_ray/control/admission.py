"""Accepting a submission whole, or refusing it whole."""

import asyncio
from collections.abc import Iterable

from fetchml_ray.control.context import Context
from fetchml_ray.control.disk import check_room
from fetchml_ray.control.drafting import Drafter
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.control.tickets import shape_of, submitted
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.submission import Entry, Submission
from fetchml_ray.node.facts import Facts
from fetchml_ray.scheduling.capacity import Demand
from fetchml_ray.scheduling.explain import beyond_limits, beyond_nodes
from fetchml_ray.store.record import Record


async def submit(context: Context, nodes: Nodes, submission: Submission) -> list[str]:
    if (ids := context.ledger.submission(submission.key)) is not None:
        return ids
    check_room(context.home, context.settings)
    records = await admit(context, nodes, submission)
    # The same request may have arrived a second time meanwhile.
    if (ids := context.ledger.submission(submission.key)) is not None:
        return ids
    ids = [record.manifest.id for record in records]
    try:
        with context.deciding() as events:
            for record in records:
                names = record.manifest.spec["secrets"]
                context.secrets.put(record.manifest.id, {n: submission.secrets[n] for n in names})
                events.append(submitted(context.ledger, context.ledger.add(record), record))
            context.ledger.add_submission(submission.key, ids)
    except Exception:
        for id in ids:
            context.secrets.drop(id)
        raise
    return ids


async def admit(context: Context, nodes: Nodes, submission: Submission) -> list[Record]:
    drafter = Drafter(context.content, context.home.runs, context.settings, submission)
    records = await asyncio.to_thread(drafter.draft_all)
    shapes = set(map(shape_of, records))
    for shape in shapes:
        if problem := beyond_limits(context.scheduler.books, shape):
            raise Refused(problem)
    for demand in {shape.demand for shape in shapes}:
        await _check_possible(context, nodes, demand)
    for entry, record in zip(submission.entries, records, strict=True):
        spec = record.manifest.spec
        spec["after"] = list(dict.fromkeys(map(context.ledger.resolve, spec["after"])))
        if entry.rerun_of:
            _inherit(record.manifest, context.ledger.get(entry.rerun_of).manifest, entry)
    return records


async def _check_possible(context: Context, nodes: Nodes, demand: Demand) -> None:
    def problem() -> str | None:
        known = list(context.scheduler.books.nodes.values())
        lacking = lacks_features(
            (member.facts for member in nodes.members.values()), demand.features
        )
        return lacking or beyond_nodes([n for n in known if demand.features <= n.features], demand)

    if not problem():
        return
    autoscale = context.settings.autoscale
    if autoscale or (autoscale is None and await context.cluster.can_grow()):
        return
    await nodes.settle()
    if text := problem():
        raise Refused(text)


def lacks_features(nodes: Iterable[Facts], features: frozenset[str]) -> str | None:
    causes = []
    for facts in nodes:
        if features <= facts.features:
            return None
        if facts.podman_problem:
            cause = facts.podman_problem
        elif "podman-gpu" not in facts.features:
            cause = "an Apple GPU cannot enter a container"
        else:
            cause = "an image needs a CDI spec to get an NVIDIA GPU, and there is none"
        causes.append(f"on {facts.name} {cause}")
    return f"the job needs a container, and {'; '.join(causes[:3])}. `fetchml doctor` says more."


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
