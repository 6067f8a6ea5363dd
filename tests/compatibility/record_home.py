"""Writes the newest release's home, bucket and backup, and its driver's answers about them.

Records name the folders of the Python that wrote them. So copy `tests` into a checkout of the
release at `PLACE/source`, install that in `PLACE/venv` on the system's Python, and run as root:

    env -i PATH=... HOME=PLACE/user PLACE/venv/bin/python -m tests.compatibility.record_home

It needs podman and MinIO. The cluster gets a host name of its own.
"""

import json
import os
import pwd
import shutil
import socket
import sqlite3
from contextlib import closing

from fetchml_ray import JobSpec
from fetchml_ray.driver.accounts.tokens import hash_of
from tests.compatibility import RELEASE, old_home, recording
from tests.compatibility.asking import USER, ask
from tests.compatibility.old_home import KEY, KEYED, MEMBER, MEMBER_TOKEN, PLACE, QUEUES, SWEEP
from tests.lab import Lab, write
from tests.s3 import SECRET, S3Server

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
SAVES = """\
    import json, os, pathlib, signal, sys, time, zipfile

    results = pathlib.Path(os.environ["FETCH_ML_RESULTS_DIR"])
    step = json.loads(pathlib.Path(sys.argv[2], "state.json").read_text())["step"] if sys.argv[1:] else 0
    print("starts after step", step)
    folder = results / f"checkpoint-{step + 1}"
    folder.mkdir()
    with zipfile.ZipFile(folder / "weights.pt", "w") as weights:
        weights.writestr("step", str(step + 1))
    (folder / "state.json").write_text(json.dumps({"step": step + 1}))
    with open(os.environ["FETCH_ML_METRICS_FILE"], "a") as metrics:
        print(json.dumps({"step": step + 1, "loss": 1 / (step + 1)}), file=metrics)
    if step == 0:
        sys.exit(1)
    if step == 1:
        time.sleep(4)
        (results / "checkpoint-3").mkdir()
        half = open(results / "checkpoint-3/weights.pt", "wb", buffering=0)
        half.write(b"PK")
        os.kill(os.getpid(), signal.SIGKILL)
    """
"""The first attempt saves and fails. The second saves, and is killed in its next save."""
SHARDS = 'cd "$FETCH_ML_RESULTS_DIR"; echo "rank $NODE_RANK" | tee -a own > "shard-$NODE_RANK"'


def fill(lab, members_token, s3):
    """Returns the ids, by what each stands for."""
    client, locked = lab.client, {"environment": {"packages": ["moving"]}}
    project = JobSpec.load(write(PLACE / "project", PROJECT))
    jobs = {
        "succeeded": lab.succeeded(
            client.submit(project, resources={"gpus": 0.5}, tags=["baseline"])
        ),
        "failed": lab.submit(FAILS, name="failed", retries=1, **locked),
        "keyed": lab.succeeded(client.submit(JobSpec(**KEYED), key=KEY)),
        "sweep": client.sweep(project, **SWEEP),
        "saving": lab.submit(
            ["python", "save.py"],
            code=write(PLACE / "saving", {"save.py": SAVES}),
            resume={"if_exists": "checkpoint-*", "args": ["--resume", "{checkpoint}"]},
            retries=1,
            **locked,
        ),
        "gang": lab.run(SHARDS, nodes=2, **locked),
    }
    private = ["submit", "--private", "--input", f"{jobs['succeeded'].id}:earlier"]
    command = ["--", "cat", "earlier/results/model.txt"]
    id = lab.cli(*private, *command, variables={"FETCH_ML_TOKEN": members_token}).stdout.strip()
    jobs["private"] = lab.succeeded(client.get_job(id))
    os.environ["FETCH_ML_USER"] = "user2"
    jobs["cancelled"] = lab.hold(name="cancelled", **locked)
    jobs["cancelled"].cancel()
    os.environ.update(FETCH_ML_USER=USER, GREETING="hello")
    for job in jobs.values():
        job.wait(120)
    lab.configure(storage=s3.address)
    lab.cli("up")  # This saves the keys.
    jobs["in bucket"] = lab.run('echo far > "$FETCH_ML_RESULTS_DIR/model.txt"', **locked)
    jobs["queued"] = lab.submit(
        'sh later.sh; cat earlier/model.txt; echo "$GREETING"',
        code=write(PLACE / "later", {"later.sh": "echo queued code\n"}),
        snapshot={"job": jobs["succeeded"].id, "at": "earlier"},
        secrets=["GREETING"],
        queue="paused",
    )
    jobs |= {f"trial {n}": job for n, job in enumerate(jobs["sweep"].jobs(), 1)}
    return {name: job.id for name, job in jobs.items()}


def stored_files(s3):
    for each in s3.client.list_objects_v2(Bucket="lab")["Contents"]:
        yield each["Key"], s3.client.get_object(Bucket="lab", Key=each["Key"])["Body"].read()


def replace_members_token(home):
    """Gives the account a token that the tests can know, hashed as the release hashes it."""
    with closing(sqlite3.connect(home.ledger)) as ledger, ledger:
        ledger.execute("UPDATE users SET token_hash = ?", (hash_of(MEMBER_TOKEN),))


def check_private(folder, tokens):
    """Fails if a recorded file has a token, or says which machine wrote it."""
    private = [*tokens, f"{pwd.getpwuid(os.getuid()).pw_dir}/", f'"{socket.gethostname()}']
    for file in (each for each in folder.rglob("*") if each.is_file()):
        found = [text for text in private if text.encode() in file.read_bytes()]
        assert not found, f"{file} has {found}"


def main():
    os.environ["FETCH_ML_USER"] = USER
    target = recording(RELEASE)
    with (
        old_home.package_index(PLACE / "index", ["1"], old_home.INDEX_PORT) as index,
        S3Server(PLACE / "s3") as s3,
    ):
        lab = Lab(PLACE, index | s3.variables, OWN_HOST_NAME, queues=QUEUES)
        worker = Lab(PLACE / "worker", index, OWN_HOST_NAME)
        try:
            old_home.start_worker(lab.up("--cpus", 2, "--gpus", 1), worker)
            token = ask(lab, "user", "add", MEMBER).strip()
            ids = fill(lab, token, s3)
            found = old_home.answers(lab, ids)
        finally:
            # Leaving a lab's `with` block would cancel the queued job.
            worker.cli("down", "--force")
            lab.cli("down", "--force")
        replace_members_token(lab.home)
        printed = {"backup": json.loads(lab.cli("backup", PLACE / "backup", "--json").stdout)}
        write(target / "bucket", dict(stored_files(s3)))
    restored = Lab(PLACE / "restored")
    printed["restore"] = ask(restored, "restore", PLACE / "backup", "--json")
    for name in ("backup", "index"):
        shutil.copytree(PLACE / name, target / name)
    old_home.store(lab.home.path, RELEASE)
    for name, value in {"ids": ids, "answers": found, "printed": printed}.items():
        (target / f"{name}.json").write_text(json.dumps(value, indent=1) + "\n")
    ray_token = (PLACE / "ray-token").read_text().strip()
    check_private(target, [token, lab.home.token, ray_token, SECRET])


if __name__ == "__main__":
    main()
