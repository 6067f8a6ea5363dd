"""Writes the newest release's `surface.json`: `python -m tests.compatibility.record_surface`.

Run it with `tests` copied into a checkout of the release, installed with the extra `jupyter`.
"""

import json
import re
import tempfile
from pathlib import Path

from tests.compatibility import RELEASE, recording, surface
from tests.lab import ROOT, Lab

IN_THE_OLD_HOME = {"fetchml backup", "fetchml restore", "fetchml user ls"}
"""`record_home` keeps what these print, as they need a home of their own."""


def keep_documented(found):
    """Drops the Python names that the manual does not show, such as a model's inner methods."""
    manual = "".join(file.read_text() for file in ROOT.glob("docs/**/*.md"))
    as_code = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))
    for part in ("python names", "python arguments"):
        for name, value in list(found[part].items()):
            is_enum_value = name.startswith(("State.", "Reason.")) and value != "property"
            word = value if is_enum_value else name.partition("(")[0].rpartition(".")[2]
            if word not in as_code:
                del found[part][name]


def check_whole(found):
    """`surface` names each `--json` command itself, and must leave none out."""
    plain = {route: answer for route, answer in found["routes"].items() if route.count(" ") == 1}
    assert [route for route, answer in plain.items() if answer["status"] != 200] == []
    with_json = {name for name, own in found["commands"].items() if "--json" in own}
    assert with_json - IN_THE_OLD_HOME <= {f"fetchml {name}" for name in found["json fields"]}


def main():
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch)) as lab:
        lab.up("--cpus", 4, "--gpus", 2)
        found = surface.declared() | surface.observed(lab, lab.folder / "project")
    keep_documented(found)
    check_whole(found)
    (recording(RELEASE) / "surface.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
