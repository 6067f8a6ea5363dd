"""`fetchml ls`."""

from typing import Annotated

import typer

from fetchml_ray.cli.connecting import driver
from fetchml_ray.cli.terminal import Json, say, show_json, show_table
from fetchml_ray.client.listing import list_jobs
from fetchml_ray.model import wording

app = typer.Typer()
_SHOWN = 50


@app.command()
def ls(
    state: Annotated[
        list[str] | None, typer.Option(metavar="STATE", help="Only in this state.")
    ] = None,
    queue: Annotated[str | None, typer.Option(metavar="NAME", help="Only in this queue.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's.")] = None,
    sweep: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this sweep's trials.")
    ] = None,
    sweeps: Annotated[bool, typer.Option("--sweeps", help="List sweeps in place of jobs.")] = False,
    limit: Annotated[
        int | None,
        typer.Option("--limit", "-n", min=1, help=f"Only the newest. A table shows {_SHOWN}."),
    ] = None,
    every: Annotated[bool, typer.Option("--all", "-a", help="Show every job.")] = False,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    if sweeps:
        _list_sweeps(driver().get("sweeps")[:limit], as_json)
        return
    limit = limit or (None if every or as_json else _SHOWN)
    jobs = list_jobs(driver(), state or (), limit, queue=queue, user=user, sweep=sweep)
    if as_json:
        show_json(jobs)
        return
    rows = [
        (
            *(job[key] for key in ("id", "name", "state", "user", "queue")),
            wording.since(job["submitted_at"]),
            wording.since(job["started_at"], job["finished_at"]),
            wording.outcome(job) or wording.pairs(job["metrics"]) or wording.pairs(job["params"]),
        )
        for job in jobs
    ]
    show_table(("ID", "NAME", "STATE", "USER", "QUEUE", "AGE", "TIME", "DETAIL"), rows)
    if len(jobs) == limit == _SHOWN:
        say(
            f"these are the newest {_SHOWN}; --all shows every job, and --state running those that run"
        )


def _list_sweeps(found: list[wording.Data], as_json: bool) -> None:
    if as_json:
        show_json(found)
        return
    keys = ("id", "name", "state", "user", "total")
    rows = [
        (*(each[key] for key in keys), wording.since(each["submitted_at"]), wording.outcome(each))
        for each in found
    ]
    show_table(("ID", "NAME", "STATE", "USER", "TRIALS", "AGE", "DETAIL"), rows)
