"""Accepting a submission whole, or refusing it whole."""

import asyncio
import os
from collections.abc import Callable

from fetchml_ray.control.context import Context
from fetchml_ray.control.disk import check_room
from fetchml_ray.control.drafting import Drafter, variant_of
from fetchml_ray.control.nodes import Nodes
from fetchml_ray.control.tickets import like, shape_of, submitted
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.spec import JUPYTER_TOKEN
from fetchml_ray.model.submission import Entry, Submission
from fetchml_ray.node.facts import Facts
from fetchml_ray.scheduling.capacity import Demand, Node
from fetchml_ray.scheduling.explain import beyond_limits, beyond_nodes
from fetchml_ray.store.record import Record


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
        firsts = await admit(context, nodes, submission)
        groups = await asyncio.to_thread(_with_variants, context, submission, firsts)
        # The same request may have arrived a second time meanwhile.
        if (ids := context.ledger.submission(submission.key)) is not None:
            return ids
        ids = [record.manifest.id for records in groups for record in records]
        try:
            with context.deciding() as events:
                for entry, records in zip(submission.entries, groups, strict=True):
                    secrets = {name: submission.secrets[name] for name in entry.spec.all_secrets}
                    secrets |= {JUPYTER_TOKEN: os.urandom(24).hex()} if entry.spec.jupyter else {}
                    first = None
                    for record in records:
                        if secrets:
                            context.secrets.put(record.manifest.id, secrets)
                        arrival = context.ledger.add(record)
                        first = first or submitted(context.ledger, arrival, record)
                        events.append(like(first, record.manifest.id, arrival))
                context.ledger.add_submission(submission.key, ids)
                along(ids)
        except Exception:
            for id in ids:
                context.secrets.drop(id)
            raise
    forget_uploads(context, submission)
    return ids


def _with_variants(
    context: Context, submission: Submission, firsts: list[Record]
) -> list[list[Record]]:
    runs = context.home.runs
    return [
        [first, *(variant_of(first, entry.spec, runs, vars(variant)) for variant in entry.variants)]
        for entry, first in zip(submission.entries, firsts, strict=True)
    ]


def forget_uploads(context: Context, submission: Submission) -> None:
    for entry in submission.entries:
        for tree in (entry.tree, entry.snapshot):
            context.uploading.pop(tree or "", None)


async def admit(context: Context, nodes: Nodes, submission: Submission) -> list[Record]:
    drafter = Drafter(context.content, context.home.runs, context.settings, submission)
    records = await asyncio.to_thread(drafter.draft_all)
    shapes = set(map(shape_of, records))
    for shape in shapes:
        if problem := beyond_limits(context.scheduler.books, shape):
            raise Refused(problem)
    if nodes.want(feature for shape in shapes for feature in shape.demand.features):
        await nodes.check_paths()
    for demand in {shape.demand for shape in shapes}:
        await _check_possible(context, nodes, demand)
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


async def _check_possible(context: Context, nodes: Nodes, demand: Demand) -> None:
    def problem() -> str | None:
        known = context.scheduler.books.nodes.values()
        return beyond_cluster([(node, nodes.members[node.name].facts) for node in known], demand)

    if not problem():
        return
    autoscale = context.settings.autoscale
    if autoscale or (autoscale is None and await context.cluster.can_grow()):
        return
    await nodes.settle()
    if text := problem():
        raise Refused(text)


def beyond_cluster(nodes: list[tuple[Node, Facts]], demand: Demand) -> str | None:
    if offering := [node for node, _ in nodes if demand.features <= node.features]:
        return beyond_nodes(offering, demand)
    lacking = [(facts, min(demand.features - node.features)) for node, facts in nodes]
    causes = "; ".join(
        f"on {facts.name} {_cause(facts, feature)}" for facts, feature in lacking[:3]
    )
    if lacking[0][1].startswith("mount:"):
        return f"no node has all that the job mounts: {causes}"
    return f"the job needs a container, and {causes}. `fetchml doctor` says more."


def _cause(facts: Facts, feature: str) -> str | None:
    causes = {
        "docker": facts.docker_problem,
        "docker-uid": "docker can run a job as another user only if the node runs as root",
        "container-gpu": "an Apple GPU cannot enter a container",
        "image-gpu": "an image needs a CDI spec to get an NVIDIA GPU, and there is none",
    }
    if feature.startswith("mount:"):
        return f"{feature.removeprefix('mount:')} is missing, leads outside mount_roots, or overlaps the home"
    return causes.get(feature, facts.podman_problem)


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
