"""A home as plain files that git can hold, and the questions that are put to its driver."""

import json
import sqlite3
import stat
import time
from contextlib import closing, contextmanager
from pathlib import Path

from tests.compatibility import recording
from tests.compatibility.asking import ask
from tests.lab import until, write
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
MEMBER, MEMBER_TOKEN = "member1", "fml_made-up"
INDEX_PORT = 28471
"""A lock of format 2 has each wheel's address and hash, so the index must come back as it was."""
_ALWAYS = "2000-01-01"
_KEPT = ("id", "config.yaml", "content", "runs", "secrets", "uploads")
"""With the ledger. The token, Ray's files and the node's caches belong to one machine."""


@contextmanager
def package_index(folder, versions, port=0):
    """Yields the variables that make uv find `moving` here, and ask no other index."""
    wheels = {f"moving/moving-{v}-py3-none-any.whl": wheel("moving", v) for v in versions}
    with serving(write(folder, wheels), port=port) as host:
        yield {"UV_DEFAULT_INDEX": f"http://{host}", "UV_NO_CACHE": "1"}


def start_worker(head, worker):
    """Joins a second node on loopback, so that gangs can run."""
    worker.variables["RAY_AUTH_TOKEN_PATH"] = head.variables["RAY_AUTH_TOKEN_PATH"]
    worker.up("--cpus", 1, "--join", head.client.status()["ray_address"])
    until(lambda: [node["state"] for node in head.client.status()["nodes"]].count("ready") == 2)


def answers(lab, ids):
    """By question, all that the driver tells about these jobs, this sweep and its users."""
    usage = ask(lab, "usage", "--since", _ALWAYS, "--json")
    audit = ask(lab, "audit", "--since", _ALWAYS, "--json")
    found = {
        "ls": ask(lab, "ls", "--json"),
        "ls --sweeps": ask(lab, "ls", "--sweeps", "--json"),
        "diff": ask(lab, "diff", ids["succeeded"], ids["failed"], "--json"),
        "usage": {key: usage[key] for key in ("users", "queues", "tags")},
        "user ls": ask(lab, "user", "ls", "--json"),
        "audit": [change for change in audit if change["action"] == "user add"],
    }
    filters = {"state": "failed", "queue": "paused", "user": "user2", "sweep": ids["sweep"]}
    filters |= {"tag": "baseline", "where": "metrics.accuracy > 0.5 and params.lr = 0.5"}
    for option, value in filters.items():
        listed = ask(lab, "ls", f"--{option}", value, "--json")
        found[f"ls --{option}"] = [job["id"] for job in listed]
    for name, id in ids.items():
        found[f"show {name}"] = ask(lab, "show", id, "--json")
        found[f"logs {name}"] = ask(lab, "logs", id)
        if name != "sweep":
            found[f"logs --build {name}"] = ask(lab, "logs", id, "--build")
            found[f"history {name}"] = lab.client.get_job(id).history()
        if name not in ("sweep", "queued"):
            found[f"events {name}"] = ask(lab, "events", id, "--json")
        if name != "queued":
            found[f"verify {name}"] = ask(lab, "verify", id, "--json")
    return json.loads(json.dumps(found))


def store(home, release):
    """Git keeps neither modes nor empty folders, so `modes.json` lists every path."""
    modes, target = {}, recording(release)
    for path in sorted(home.rglob("*")):
        name = path.relative_to(home)
        if name.parts[0] in _KEPT:
            key = f"{name}/" if path.is_dir() else str(name)
            modes[key] = f"{stat.S_IMODE(path.stat().st_mode):o}"
            if path.is_file():
                write(target / "home", {name: path.read_bytes()})
    (target / "modes.json").write_text(json.dumps(modes, indent=1) + "\n")
    with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger:
        (version,) = ledger.execute("PRAGMA user_version").fetchone()
        lines = ["PRAGMA journal_mode = WAL;", *ledger.iterdump()]
    (target / "ledger.sql").write_text("\n".join([*lines, f"PRAGMA user_version = {version};\n"]))


def recorded(release, name, folder):
    """A recorded file, as the release would have written it in `folder` in place of `PLACE`."""
    return (recording(release) / name).read_bytes().replace(bytes(PLACE), bytes(folder))


def restore(release, folder):
    """Lays the release's home out in `folder/home`."""
    home = folder / "home"
    home.mkdir(mode=0o700, exist_ok=True)
    for name, mode in json.loads(recorded(release, "modes.json", folder)).items():
        if name.endswith("/"):
            (home / name).mkdir()
        else:
            (home / name).write_bytes(recorded(release, f"home/{name}", folder))
        (home / name).chmod(int(mode, 8))
    with closing(sqlite3.connect(home / "ledger.sqlite")) as ledger, ledger:
        ledger.executescript(recorded(release, "ledger.sql", folder).decode())
        # Submission keys expire, and the recording grows older. The first format has no such table.
        if ledger.execute("PRAGMA user_version").fetchone() > (1,):
            ledger.execute("UPDATE submission_keys SET at = ?", (time.time(),))


def fill_bucket(release, s3):
    """Uploads what the release had in object storage."""
    folder = recording(release) / "bucket"
    for file in folder.rglob("*"):
        if file.is_file():
            key = str(file.relative_to(folder))
            s3.client.put_object(Bucket="lab", Key=key, Body=file.read_bytes())
