"""Commands that queue and stop jobs."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from fetchml_ray.cli.options import Target, load_spec, with_job_options
from fetchml_ray.cli.terminal import (
    Id,
    Ids,
    Json,
    driver,
    end_progress,
    progress,
    say,
    show,
    show_json,
)
from fetchml_ray.client.connection import Connection, user_name
from fetchml_ray.client.following import Output, follow, job_path, sweep_path
from fetchml_ray.model import wording
from fetchml_ray.model.errors import FetchError, Refused
from fetchml_ray.model.secrets import secrets_of
from fetchml_ray.model.states import Reason, State, is_sweep

if TYPE_CHECKING:
    from fetchml_ray.client.client import Client
    from fetchml_ray.client.job import Job

app = typer.Typer()
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan, and queue nothing.")]


class JobEnded(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


def connected() -> "Client":
    from fetchml_ray.client.client import connect

    client = connect(progress=progress)
    client.connection.on_outage = say
    return client


def _prepared(
    target: str, overrides: dict[str, Any], dry_run: bool, as_json: bool
) -> tuple["Client", dict[str, Any]]:
    spec = load_spec(target, overrides)
    secrets_of(spec.all_secrets, os.environ)  # Before a cluster is started for it.
    if dry_run:
        from fetchml_ray.cli.planning import show_plan

        show_plan(spec, as_json)
        raise typer.Exit
    client = connected()
    return client, client.prepare([spec])


def _announce(job: "Job") -> list[str]:
    manifest = job.manifest()
    granted = wording.resources(manifest.resources.model_dump())
    say(f"job {job.id} ({manifest.name}) is in queue {manifest.queue} with {granted}")
    for notice in manifest.notices:
        say(f"note: {notice}")
    return manifest.notices


@app.command()
@with_job_options
def run(
    target: Target = ".",
    dry_run: DryRun = False,
    as_json: Json = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Submit a job, stream its log and exit with its code. A command goes after `--`."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    client, submission = _prepared(target, overrides, dry_run, as_json)
    asked = threading.Event()

    def interrupt(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    def cancel_when_asked() -> None:
        asked.wait()
        try:
            job.cancel()
            say("cancelling; interrupt again to stop waiting for that")
        except FetchError as error:
            say(f"job {job.id} could not be cancelled: {error}")

    # From here on a job may exist, so a signal must reach it and not just end this process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    (job,) = client.send(submission)
    canceller = threading.Thread(target=cancel_when_asked, daemon=True)
    canceller.start()
    try:
        stream(client.connection, job.id, _announce(job), log_to=sys.stderr if as_json else None)
    finally:
        if asked.is_set():
            canceller.join(10)
    manifest = job.manifest()
    say(wording.ending(manifest.model_dump(mode="json")))
    if as_json:
        show_json(manifest.model_dump(mode="json"))
    if manifest.state is State.CANCELLED:
        raise JobEnded(130)
    if manifest.reason is Reason.TIMEOUT:
        raise JobEnded(124)
    raise JobEnded(0 if manifest.state is State.SUCCEEDED else manifest.exit_code or 125)


def stream(
    connection: Connection,
    id: str,
    told: list[str],
    log_bytes: int = 0,
    log_to: TextIO | None = None,
) -> None:
    """The job's output goes to standard output, and all else to standard error."""
    attempts = None
    for news in follow(connection, id, log_bytes):
        if isinstance(news, Output):
            end_progress()
            target = (log_to or sys.stdout) if news.stream == "job" else sys.stderr
            target.buffer.write(news.data)
            target.buffer.flush()
            continue
        for notice in news.notices[len(told) :]:
            say(f"note: {notice}")
        if attempts and len(news.attempts) > attempts:
            say(f"attempt {len(news.attempts)} starts; last time {news.attempts[-2]}")
        told, attempts = news.notices, len(news.attempts)
        if news.state is State.QUEUED and news.message:
            progress(news.message)
        else:
            end_progress()


@app.command()
@with_job_options
def submit(
    target: Target = ".",
    dry_run: DryRun = False,
    as_json: Json = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Submit a job and print its id. A command goes after `--`."""
    client, submission = _prepared(target, overrides, dry_run, as_json)
    _queue(client, submission, as_json)


@app.command()
@with_job_options
def rerun(
    id: Id,
    resume: Annotated[
        bool, typer.Option("--resume", help="Start from the files that it left.")
    ] = False,
    *,
    overrides: dict[str, Any],
) -> None:
    """Submit a job again, with the same code, packages, image and data. Prints the new id.

    For a sweep, its failed trials are run again.
    """
    client = connected()
    if not is_sweep(id):
        _queue(client, client.prepare_rerun(id, resume, overrides))
    elif overrides or resume:
        raise Refused(
            "a sweep's failed trials are run again as they were; rerun one trial to change it"
        )
    else:
        (sweep := client.get_sweep(id)).rerun_failed()
        show(sweep.id)


def _queue(client: "Client", submission: dict[str, Any], as_json: bool = False) -> None:
    (job,) = client.send(submission)
    if as_json:
        show_json(job.manifest().model_dump(mode="json"))
    else:
        show(job.id)
    with suppress(FetchError):
        _announce(job)


@app.command()
def wait(
    ids: Ids,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long.")
    ] = None,
) -> None:
    """Wait for jobs. Exits 0 if all succeeded, else 1."""
    from fetchml_ray.client.job import Job, as_completed
    from fetchml_ray.model.units import parse_duration

    connection, succeeded = driver(), True
    try:
        seconds = None if timeout is None else parse_duration(timeout)
    except ValueError as error:
        raise FetchError(f"--timeout: {error}") from None
    try:
        for each in as_completed([Job(connection, id) for id in ids], seconds):
            found = connection.get((sweep_path if is_sweep(each.id) else job_path)(each.id))
            say(wording.ending(found))
            succeeded &= found["state"] == State.SUCCEEDED
    except TimeoutError as error:
        say(str(error))
        succeeded = False
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def cancel(
    ids: Ids,
    force: Annotated[bool, typer.Option("--force", help="Also another user's job.")] = False,
) -> None:
    """Cancel jobs. Returns once the request is stored."""
    asked = driver().post("cancel", ids=ids, user=user_name(), force=force)
    say(f"cancelling {wording.some(asked)}" if asked else "nothing to cancel: it has already ended")
