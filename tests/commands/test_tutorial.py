"""The tutorial's commands, as they stand in the manual, in one shell with a new home."""

import re

import pytest

from tests.lab import ROOT, Lab, write

pytestmark = pytest.mark.slow


def test_the_tutorial_runs_and_prints_what_it_says(tmp_path):
    text = (ROOT / "docs/tutorial.md").read_text()
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    promised = re.findall(
        r"(?:ends with|first, with|That prints) `([^`]+)`", text.replace("\n", " ")
    )
    with Lab(tmp_path, dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")) as lab:
        done = lab.cli("-ec", commands, program="bash", cwd=write(tmp_path / "work", {}))
        assert not lab.client.connection.is_up()
    assert len(promised) == 4
    assert [each for each in promised if f"{each}\n" not in done.stdout] == []
