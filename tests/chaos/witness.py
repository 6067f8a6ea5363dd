"""The job of a storm. It writes down what it finds and does, and ten times a second that it runs.

Its evidence goes to a mounted folder, past fetchml. It waits out a full disk, so that how it ends
depends only on its parameters.
"""

import contextlib
import hashlib
import json
import os
import signal
import time
from pathlib import Path

VARIABLES = os.environ
JOB, ATTEMPT = VARIABLES["FETCH_ML_JOB_ID"], int(VARIABLES["FETCH_ML_ATTEMPT"])
RANK, NODES = int(VARIABLES["FETCH_ML_NODE_RANK"]), int(VARIABLES["FETCH_ML_NODES"])
RESULTS, OWN = Path(VARIABLES["FETCH_ML_RESULTS_DIR"]), f"{ATTEMPT}-{RANK}"
PARAMS = {
    name.removeprefix("FETCH_ML_PARAM_").lower(): float(value)
    for name, value in VARIABLES.items()
    if name.startswith("FETCH_ML_PARAM_")
}
EVIDENCE = os.open(f"evidence/{JOB}.{ATTEMPT}.{RANK}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
STEP_S = 1.5
LONGEST_LIFE_S = 120


def note(kind, **facts):
    os.write(EVIDENCE, json.dumps({"kind": kind, "at": time.time(), **facts}).encode() + b"\n")


def digest(data):
    return hashlib.sha256(data).hexdigest()


def digests(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): digest(file.read_bytes()) for file in files}


def save(area, name, size):
    """The file appears whole, and no two files or versions are alike."""
    data, draft = os.urandom(size), Path(VARIABLES["HOME"], "draft")
    note("saving", path=f"{area}/{name}", digest=digest(data))
    while True:
        try:
            draft.write_bytes(data)
            draft.replace(RESULTS / name if area == "results" else name)
            break
        except OSError:
            time.sleep(0.2)
    note("saved", path=f"{area}/{name}", digest=digest(data))


def say(line):
    print(line, flush=True)
    note("said", line=line)


def tell_mlflow():
    import urllib.request

    point = {"key": f"told{ATTEMPT}", "value": 1, "timestamp": 1, "step": 0}
    request = urllib.request.Request(
        f"{VARIABLES['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/runs/log-metric",
        json.dumps({"run_id": VARIABLES["MLFLOW_RUN_ID"], **point}).encode(),
        {"Content-Type": "application/json"},
    )
    with contextlib.suppress(Exception), urllib.request.urlopen(request, timeout=3):
        note("logged", metric=point["key"])


def beat():
    """It is detached and deaf, so it goes on unless fetchml really ends it."""
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for _ in range(10 * LONGEST_LIFE_S):
        note("beat")
        time.sleep(0.1)
    os._exit(0)


def package():
    with contextlib.suppress(ImportError):
        return __import__("stamp").VERSION
    return None


def main():
    note(
        "start",
        device=RESULTS.stat().st_dev,
        gpus=[int(each) for each in VARIABLES["FETCH_ML_GPU_IDS"].split(",") if each],
        params=PARAMS,
        code=Path("version").read_text(),
        package=package(),
        data=digests("data"),
        earlier=digests("earlier"),
        found=digests(RESULTS),
    )
    if not os.fork():
        beat()
    if PARAMS["stubborn"]:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    say(f"attempt {ATTEMPT} of {JOB} has started on rank {RANK}")
    save("results", f"first-{OWN}", 100)
    if "MLFLOW_RUN_ID" in VARIABLES:
        tell_mlflow()
    steps, rest = divmod(PARAMS["seconds"], STEP_S)
    for step in range(int(steps)):
        time.sleep(STEP_S)
        save("results", f"state-rank{RANK}.pt", int(PARAMS["size"]))
        say(f"step {step}")
    time.sleep(rest)
    save("workspace", f"last-{OWN}", int(PARAMS["size"]))
    say(f"score: {PARAMS['seconds'] + 1000 * ATTEMPT}")
    code = 3 if PARAMS["failures"] >= ATTEMPT and RANK == NODES - 1 else 0
    note("end", code=code)
    os._exit(code)


main()
