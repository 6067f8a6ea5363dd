"""Clearing what Ray keeps of ended workers. With a worker for every attempt, it adds up over weeks."""

import re
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

_EVERY = 60
_LOGS_KEPT_FOR = 3600
"""Seconds. The dashboard shows them meanwhile, and the job's own log is in its run folder."""
_WORKER_LOG = re.compile(r"(?:python-core-)?worker-.*[-_](\d+)\.(?:out|err|log)(?:\.\d+)?")


def keep_tidy(ray_start: list[str], variables: Mapping[str, str]) -> None:
    """Goes on for ever, for the node that these arguments started."""
    flags = dict(argument.partition("=")[::2] for argument in ray_start)
    while True:
        time.sleep(_EVERY)
        with suppress(KeyError, OSError, HTTPException):
            remove_worker_logs(Path(flags["--temp-dir"]), _LOGS_KEPT_FOR)
            scrape(flags["--node-ip-address"], int(flags["--metrics-export-port"]), variables)


def remove_worker_logs(temp: Path, kept_for: float) -> None:
    for file in temp.glob("session_2*/logs/**/*worker-*"):
        with suppress(FileNotFoundError):
            found, age = _WORKER_LOG.fullmatch(file.name), time.time() - file.stat().st_mtime
            if found and age >= kept_for and not psutil.pid_exists(int(found[1])):
                file.unlink()


def scrape(host: str, port: int, variables: Mapping[str, str]) -> bytes:
    """Ray's agent forgets the gauges of an ended worker only when its metrics are read."""
    token = variables.get("RAY_AUTH_TOKEN") or Path(variables["RAY_AUTH_TOKEN_PATH"]).read_text()
    with closing(HTTPConnection(host, port, timeout=_EVERY)) as connection:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token.strip()}"})
        return connection.getresponse().read()
