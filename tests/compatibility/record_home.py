"""Writes `release/`, apart from `surface.json`: `python -m tests.compatibility.record_home`.

Run it as root, with this folder copied into a checkout of the release. The cluster gets a host name
of its own, so that the records say nothing about the machine.
"""

import json
import os
import shutil

from fetchml_ray import JobSpec
from tests.compatibility import RECORDED, old_home
from tests.compatibility.asking import USER
from tests.compatibility.old_home import KEY, KEYED, PLACE, QUEUES, SWEEP
from tests.lab import Lab, write

OWN_HOST_NAME = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
PROJECT = {
    "fetchml.yaml": """\
        command: python train.py {lr}
        params: {lr: 0.5}
        snapshot: ./data
        metrics: {patterns: {accuracy: 'accuracy: (\\S+)'}}
        """,
    "requirements.txt": "moving\n",
    "data/words.txt": "old data\n",
    "train.py": """\
        import json, os, pathlib, sys
        import moving

        lr, results = float(sys.argv[1]), pathlib.Path(os.environ["FETCH_ML_RESULTS_DIR"])
        print(open("data/words.txt").read(), end="")
        with open(os.environ["FETCH_ML_METRICS_FILE"], "a") as metrics:
            for step in (1, 2):
                print(json.dumps({"step": step, "loss": lr / step}), file=metrics)
        print("accuracy: 0.75")
        (results / "empty").mkdir(exist_ok=True)
        (results / "model.txt").write_text(f"lr {lr}\\n")
        (results / "predict.sh").write_text("echo 1\\n")
        (results / "predict.sh").chmod(0o755)
        pathlib.Path("notes.txt").write_text("made in the workspace\\n")
        """,
}
FAILS = 'echo "attempt $FETCH_ML_ATTEMPT" | tee -a "$FETCH_ML_RESULTS_DIR/tries.txt"; exit 3'


def fill(lab):
    """Returns the ids, by what each stands for."""
    client, locked = lab.client, {"environment": {"packages": ["moving"]}}
    project = JobSpec.load(write(PLACE / "project", PROJECT))
    jobs = {
        "succeeded": lab.succeeded(client.submit(project, resources={"gpus": 0.5})),
        "failed": lab.submit(FAILS, name="failed", retries=1, **locked),
        "keyed": lab.succeeded(client.submit(JobSpec(**KEYED), key=KEY)),
        "sweep": client.sweep(project, **SWEEP),
    }
    os.environ["FETCH_ML_USER"] = "user2"
    jobs["cancelled"] = lab.hold(name="cancelled", **locked)
    jobs["cancelled"].cancel()
    os.environ.update(FETCH_ML_USER=USER, GREETING="hello")
    for job in jobs.values():
        job.wait(120)
    jobs["queued"] = lab.submit(
        'sh later.sh; cat earlier/model.txt; echo "$GREETING"',
        code=write(PLACE / "later", {"later.sh": "echo queued code\n"}),
        snapshot={"job": jobs["succeeded"].id, "at": "earlier"},
        secrets=["GREETING"],
        queue="paused",
    )
    jobs |= {f"trial {n}": job for n, job in enumerate(jobs["sweep"].jobs(), 1)}
    return {name: job.id for name, job in jobs.items()}


def main():
    os.environ["FETCH_ML_USER"] = USER
    PLACE.mkdir()
    with old_home.package_index(PLACE / "index", ["1"]) as index:
        lab = Lab(PLACE, index, OWN_HOST_NAME, queues=QUEUES)
        try:
            ids = fill(lab.up("--cpus", 2, "--gpus", 1))
            found = old_home.answers(lab, ids)
        finally:
            # Leaving a lab's `with` block would cancel the queued job.
            lab.cli("down", "--force")
    old_home.store(lab.home.path)
    for name, value in {"ids.json": ids, "answers.json": found}.items():
        (RECORDED / name).write_text(json.dumps(value, indent=1) + "\n")
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    main()
