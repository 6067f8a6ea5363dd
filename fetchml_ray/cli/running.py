"""Commands that queue a job."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fetchml_ray.cli.connecting import connected
from fetchml_ray.cli.options import DryRun, Target, load_spec, with_job_options
from fetchml_ray.cli.streaming import stream
from fetchml_ray.cli.terminal import Id, Json, say, show, show_json
from fetchml_ray.model import wording
from fetchml_ray.model.errors import FetchError, Refused
from fetchml_ray.model.secrets import secrets_of
from fetchml_ray.model.states import Reason, State, is_sweep

if TYPE_CHECKING:
    from fetchml_ray.client.client import Client
    from fetchml_ray.client.job import Job

app = typer.Typer()


class JobEnded(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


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
    chosen = manifest.environment.model_dump(
        include={"kind", "file", "python_wanted", "python_from"}
    )
    say(
        f"environment: {wording.environment(chosen, 'the image' if manifest.image else 'the node')}"
    )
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


@app.command()
def init(
    folder: Annotated[str, typer.Argument(metavar="[DIR]", help="The project folder.")] = ".",
    force: Annotated[
        bool, typer.Option("--force", help="Replace a job file that is there.")
    ] = False,
) -> None:
    """Write a short, commented fetchml.yaml from what is in the folder."""
    from fetchml_ray.client.starting import init as write_job_file

    file = write_job_file(folder, force=force)
    show(file.read_text().rstrip())
    say(f"wrote {file}")


def _queue(client: "Client", submission: dict[str, Any], as_json: bool = False) -> None:
    (job,) = client.send(submission)
    if as_json:
        show_json(job.manifest().model_dump(mode="json"))
    else:
        show(job.id)
    with suppress(FetchError):
        _announce(job)
