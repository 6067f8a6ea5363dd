"""Asking a lab's driver through the command line, without the cost of starting Python."""

import json

from typer.testing import CliRunner

from fetchml_ray.cli.main import app

USER = "user1"


def ask(lab, *arguments):
    """The output of a command that must succeed, parsed if it was given `--json`."""
    variables = {"FETCH_ML_HOME": str(lab.home.path), "FETCH_ML_USER": USER}
    done = CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)
    assert done.exit_code == 0, f"{arguments} exited with {done.exit_code}: {done.output}"
    return json.loads(done.stdout) if "--json" in arguments else done.stdout
