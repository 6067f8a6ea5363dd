"""The manual keeps up with the code."""

import re
import runpy

import pytest
import typer

import fetchml_ray
from fetchml_ray.cli.main import app
from tests.lab import ROOT

GENERATE = runpy.run_path(ROOT / "docs/generate.py")


@pytest.mark.parametrize("name", GENERATE["PAGES"])
def test_the_reference_is_what_the_models_say(name):
    assert (ROOT / "docs" / name).read_text() == GENERATE["page"](name), "run `make docs`"


def test_every_command_and_public_name_is_in_the_manual():
    text = (ROOT / "docs/commands.md").read_text()
    assert [name for name in typer.main.get_command(app).commands if f"`{name}" not in text] == []
    assert [name for name in fetchml_ray.__all__ if name not in text] == []
    stub = (ROOT / "fetchml_ray/__init__.pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == sorted(fetchml_ray.__all__)


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")):
        targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == []
