"""`fetchml node`: what to do about a machine that does not come back."""

from typing import Annotated

import typer

from fetchml_ray.cli.connecting import driver
from fetchml_ray.cli.terminal import say
from fetchml_ray.system.units import some

app = typer.Typer(help="Deal with a machine that does not answer.", no_args_is_help=True)

Name = Annotated[
    str, typer.Argument(help="As `status` gives it, or a unique prefix.", show_default=False)
]


@app.command()
def lost(name: Name) -> None:
    """Say that a machine is off, so that its jobs go elsewhere now.

    If it is only cut off, they then run twice until node_timeout has passed.
    """
    done = driver().post("nodes/lost", node=name)
    moved = f"; no longer waiting for it: {some(done['jobs'])}" if done["jobs"] else ""
    say(f"{done['node']} is taken to be off until it joins again{moved}")


@app.command()
def rm(
    name: Name,
    force: Annotated[
        bool, typer.Option("--force", help="Give up the results that it owes.")
    ] = False,
) -> None:
    """Forget a machine that is gone, so that no job waits for it."""
    done = driver().post("nodes/remove", node=name, force=force)
    given_up = f"; results given up: {some(done['jobs'])}" if done["jobs"] else ""
    say(f"forgot {done['node']}{given_up}")
