"""Writes `release/surface.json`: `python -m tests.compatibility.record_surface`.

Run it with this folder copied into a checkout of the release.
"""

import json
import re
import tempfile
from pathlib import Path

from tests.compatibility import RECORDED, surface
from tests.lab import ROOT, Lab


def check_whole(found):
    """`surface` names each route and `--json` command itself, and must leave none out."""
    source = "".join(file.read_text() for file in ROOT.glob("fetchml_ray/api/*.py"))
    routes = {f"{m.upper()} {path}" for m, path in re.findall(r'@routes\.(\w+)\("(.+)"\)', source)}
    answered = {route for route, answer in found["routes"].items() if answer["status"] == 200}
    assert routes - answered == {"POST /v1/close"}, routes - answered
    with_json = {name for name, own in found["commands"].items() if "--json" in own}
    assert with_json <= {f"fetchml {name}" for name in found["json fields"]}


def main():
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch)) as lab:
        lab.up("--cpus", 4, "--gpus", 2)
        found = surface.declared() | surface.observed(lab, lab.folder / "project")
    check_whole(found)
    (RECORDED / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
