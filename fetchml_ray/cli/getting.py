"""`fetchml get`: a copy of a job's run folder."""

from pathlib import Path
from typing import Annotated

import typer

from fetchml_ray.cli.connecting import driver
from fetchml_ray.cli.terminal import Id, progress, say
from fetchml_ray.client.listing import each_job
from fetchml_ray.model.errors import NotFound
from fetchml_ray.model.states import is_sweep
from fetchml_ray.system.scan import PathInfo
from fetchml_ray.system.units import counted, format_size

app = typer.Typer()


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

    connection, files = driver(), list[PathInfo]()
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
