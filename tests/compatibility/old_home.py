"""A home as plain files that git can hold, and the questions that are put to its driver."""

import json
import shutil
import sqlite3
import stat
from contextlib import closing, contextmanager
from pathlib import Path

from tests.compatibility import RECORDED
from tests.compatibility.asking import ask
from tests.lab import write
from tests.projects import serving, wheel

PLACE = Path("/tmp/fetchml-release")
"""Where the home and its project were. Records name their folders by absolute path."""
QUEUES = {"default": {}, "paused": {"max_running": 0}}
KEY = "nightly-1"
KEYED = {"code": None, "shell": "echo once", "name": "keyed"}
SWEEP = {
    "space": {"lr": {"uniform": [0, 1]}},
    "trials": 2,
    "metric": "loss",
    "mode": "min",
    "key": "search-1",
}
_KEPT = ("id", "config.yaml", "content", "runs", "secrets")
"""With the ledger. The token, Ray's files and the node's caches belong to one machine."""


@contextmanager
def package_index(folder, versions):
    """Yields the variables that make uv find `moving` here, and ask no other index."""
    wheels = {f"moving/moving-{v}-py3-none-any.whl": wheel("moving", v) for v in versions}
    with serving(write(folder, wheels)) as host:
        yield {"UV_DEFAULT_INDEX": f"http://{host}", "UV_NO_CACHE": "1"}


def answers(lab, ids):
    """By question, all that the driver tells about these jobs and this sweep."""
    found = {
        "ls": ask(lab, "ls", "--json"),
        "ls --sweeps": ask(lab, "ls", "--sweeps", "--json"),
        "diff": ask(lab, "diff", ids["succeeded"], ids["failed"], "--json"),
    }
    filters = {"state": "failed", "queue": "paused", "user": "user2", "sweep": ids["sweep"]}
    for option, value in filters.items():
        listed = ask(lab, "ls", f"--{option}", value, "--json")
        found[f"ls --{option}"] = [job["id"] for job in listed]
    for name, id in ids.items():
        found[f"show {name}"] = ask(lab, "show", id, "--json")
        found[f"logs {name}"] = ask(lab, "logs", id)
        if name != "sweep":
            found[f"logs --build {name}"] = ask(lab, "logs", id, "--build")
            found[f"history {name}"] = lab.client.get_job(id).history()
        if name != "queued":
            found[f"verify {name}"] = ask(lab, "verify", id, "--json")
    return json.loads(json.dumps(found))


def store(home):
    """Git keeps neither modes nor empty folders, so `modes.json` lists every path."""
    modes = {}
    shutil.rmtree(RECORDED / "home", ignore_errors=True)
    (RECORDED / "home").mkdir(parents=True)
    for path in sorted(home.rglob("*")):
        name = path.relative_to(home)
        if name.parts[0] in _KEPT:
            modes[f"{name}{'/' * path.is_dir()}"] = f"{stat.S_IMODE(path.stat().st_mode):o}"
            if path.is_file():
                write(RECORDED / "home", {name: path.read_bytes()})
    (RECORDED / "modes.json").write_text(json.dumps(modes, indent=1) + "\n")
    with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger:
        (version,) = ledger.execute("PRAGMA user_version").fetchone()
        lines = ["PRAGMA journal_mode = WAL;", *ledger.iterdump()]
    (RECORDED / "ledger.sql").write_text("\n".join([*lines, f"PRAGMA user_version = {version};\n"]))


def recorded(name, folder):
    """A recorded file, as the release would have written it in `folder` in place of `PLACE`."""
    return (RECORDED / name).read_bytes().replace(bytes(PLACE), bytes(folder))


def restore(folder):
    """Lays the home out in `folder/home`."""
    home = folder / "home"
    home.mkdir(mode=0o700, exist_ok=True)
    for name, mode in json.loads(recorded("modes.json", folder)).items():
        if name.endswith("/"):
            (home / name).mkdir()
        else:
            (home / name).write_bytes(recorded(f"home/{name}", folder))
        (home / name).chmod(int(mode, 8))
    with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger:
        ledger.executescript(recorded("ledger.sql", folder).decode())
