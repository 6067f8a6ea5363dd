"""Named Jupyter workspaces. Each is a line of jobs, of which each starts from what the last left."""

import math
from contextlib import suppress
from typing import Any

from fetchml_ray.control import admission, commands, housekeeping
from fetchml_ray.control.context import Context
from fetchml_ray.control.crew import Crew
from fetchml_ray.model.errors import NotFound, Refused
from fetchml_ray.model.spec.job import JUPYTER_TOKEN
from fetchml_ray.protocol.submission import Submission
from fetchml_ray.store.ledger import WORKSPACES
from fetchml_ray.system.files import read_range


def _all(context: Context) -> dict[str, dict[str, Any]]:
    return dict(context.ledger.note(WORKSPACES) or {})


def _named(context: Context, user: str, name: str) -> dict[str, Any]:
    if not (found := _all(context).get(f"{user}/{name}")):
        raise NotFound(f"{user} has no workspace {name!r}; `fetchml jupyter ls` lists them")
    return found


def _store(context: Context, user: str, name: str, workspace: dict[str, Any] | None) -> None:
    changed = {**_all(context), f"{user}/{name}": workspace}
    context.ledger.set_note(WORKSPACES, {key: value for key, value in changed.items() if value})


async def listing(context: Context, crew: Crew, user: str) -> list[dict[str, Any]]:
    rows = []
    for key, workspace in _all(context).items():
        owner, _, name = key.rpartition("/")
        if owner != user:
            continue
        job, url = context.ledger.get(workspace["jobs"][-1]).manifest, None
        if job.state == "running" and (member := crew.nodes.members.get(job.attempts[-1].node)):
            address = await member.call(
                read_range, member.facts.work.attempt(job.id, len(job.attempts)).address, 0, 99
            )
            token = context.secrets.get(job.id).get(JUPYTER_TOKEN)
            url = f"http://{address.decode()}/lab?token={token}" if address and token else None
        state = "stopped" if job.state == "cancelled" else job.state
        state = "in the trash" if workspace["trashed"] else state
        rows.append({"name": name, "state": state, "job": job.id, "url": url})
    return rows


async def start(context: Context, crew: Crew, name: str, submission: Submission) -> str:
    user, spare = submission.user, list[str]()

    def earlier() -> list[str]:
        workspace = _all(context).get(f"{user}/{name}", {"jobs": [], "trashed": False})
        if workspace["trashed"]:
            raise Refused(
                f"the workspace {name} is in the trash; restore it, or remove it with --purge"
            )
        if (workspace["jobs"] or [None])[-1] != submission.entries[0].rerun_of:
            raise Refused(f"the workspace {name} was started meanwhile; see `fetchml jupyter ls`")
        return list(workspace["jobs"])

    def note(ids: list[str]) -> None:
        jobs, source = earlier(), context.ledger.get(ids[0]).manifest.resumed_from
        spare.extend(id for id in jobs if id != source)
        _store(context, user, name, {"jobs": [*filter(None, [source]), ids[0]], "trashed": False})

    (id,) = await admission.submit(context, crew.nodes, submission, note)
    # Each job holds all of the workspace, so only the one that this starts from is still needed.
    with suppress(Refused):
        await housekeeping.remove(context, spare, user, force=True)
    return id


async def stop(context: Context, user: str, name: str) -> None:
    job = _named(context, user, name)["jobs"][-1]
    commands.cancel(context, [job], user, force=False)
    await context.until(lambda: job not in context.scheduler.state.jobs, math.inf)


async def remove(context: Context, user: str, name: str, purge: bool) -> None:
    await stop(context, user, name)
    workspace = _named(context, user, name)
    _store(context, user, name, None if purge else {**workspace, "trashed": True})
    if purge:
        await housekeeping.remove(context, workspace["jobs"], user, force=True)


def restore(context: Context, user: str, name: str) -> None:
    _store(context, user, name, {**_named(context, user, name), "trashed": False})
