"""Commands that wait for a job's end, or bring it about."""

from typing import Annotated

import typer

from fetchml_ray.cli.connecting import driver
from fetchml_ray.cli.terminal import Ids, say
from fetchml_ray.client.connection import user_name
from fetchml_ray.client.following import job_path, sweep_path
from fetchml_ray.model import wording
from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.states import State, is_sweep
from fetchml_ray.system.units import some

app = typer.Typer()
_MAX_EXPLAINED = 10


@app.command()
def wait(
    ids: Ids,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Give up after this long.")
    ] = None,
) -> None:
    """Wait for jobs. Exits 0 if all succeeded, else 1."""
    from fetchml_ray.client.job import Job, as_completed
    from fetchml_ray.system.units import parse_duration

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
    connection = driver()
    asked = connection.post("cancel", ids=ids, user=user_name(), force=force)
    say(f"cancelling {some(asked)}" if asked else "nothing to cancel: it has already ended")
    for id in [id for id in asked[:_MAX_EXPLAINED] if not is_sweep(id)]:
        if (job := connection.get(job_path(id))).get("node_unreachable"):
            say(f"job {id}: {job['message']}")
