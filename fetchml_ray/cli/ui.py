"""`fetchml ui`: the queue in a browser."""

import typer

app = typer.Typer()
