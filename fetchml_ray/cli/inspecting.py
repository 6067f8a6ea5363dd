"""Commands that look at jobs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fetchml_ray.cli.running import stream
from fetchml_ray.cli.terminal import (
    Id,
    Json,
    driver,
    progress,
    say,
    show_json,
    show_table,
)
from fetchml_ray.client.connection import Connection
from fetchml_ray.client.following import job_path
from fetchml_ray.client.listing import each_job, list_jobs
from fetchml_ray.model import wording
from fetchml_ray.model.errors import NotFound
from fetchml_ray.model.outputs import Output
from fetchml_ray.model.states import is_sweep
from fetchml_ray.model.units import MB, counted, format_size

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


@app.command()
def logs(
    id: Id,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends.")
    ] = False,
    tail: Annotated[
        int | None, typer.Option(min=1, help="Only the last lines, from the last 1 MB.")
    ] = None,
    build: Annotated[
        bool, typer.Option("--build", help="The output of building its environment.")
    ] = False,
) -> None:
    """Print a job's output, or that of each trial of a sweep."""
    connection = driver()
    for job in each_job(connection, id, follow):
        if is_sweep(id):
            say(f"job {job}:")
        _print_log(connection, job, follow, tail, build)


def _print_log(
    connection: Connection, id: str, follow: bool, tail: int | None, build: bool
) -> None:
    path, name = job_path(id), "build" if build else "job"
    end = connection.get(f"{path}/watch")["build_bytes" if build else "log_bytes"]
    chunks = connection.download(
        f"{path}/log", stream=name, offset=max(0, end - MB) if tail else 0, end=end
    )
    sys.stdout.buffer.writelines(
        b"".join(chunks).splitlines(keepends=True)[-tail:] if tail else chunks
    )
    sys.stdout.buffer.flush()
    if follow and not build:
        stream(connection, id, [], end)


@app.command()
def get(
    id: Id,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="The folder to copy into.")],
    only: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only these, like '*.pt'.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that are there.")] = False,
) -> None:
    """Copy a job's run folder: its results, changed workspace files, logs and manifest.

    Each trial of a sweep gets a folder of its own.
    """
    from fetchml_ray.client.download import download

    connection, files = driver(), list[Output]()
    for job in each_job(connection, id):
        try:
            files += download(
                connection,
                job,
                destination / job if is_sweep(id) else destination,
                only,
                force,
                progress,
            ).values()
        except NotFound:
            if not is_sweep(id):
                raise
    size = format_size(sum(output.size for output in files))
    say(f"{counted(len(files), 'file')} ({size}) in {destination}")
