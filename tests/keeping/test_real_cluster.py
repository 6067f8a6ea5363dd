"""Keeping results, where it takes real processes, containers or disks to show."""

import json
import os
import shutil
from contextlib import suppress

import pytest

from fetchml_ray import Unreachable
from fetchml_ray.client import download
from tests.lab import Lab, python, until, write
from tests.s3 import SECRET

SAVING = """
    import os, sys, time
    if os.environ["FETCH_ML_ATTEMPT"] != "1":
        sys.exit(print("resumed from", open("last.pt").read()))
    open("last.pt", "w").write("whole")
    while not os.path.exists(os.environ["TMPDIR"] + "/go"):
        time.sleep(0.05)
    with open("last.pt", "w", buffering=1) as file:
        print("only half of it", file=file)
        print("saving", flush=True)
        time.sleep(600)
"""


def test_a_job_that_is_killed_in_mid_save_resumes_from_its_whole_checkpoint(lab, runtime, tmp_path):
    lab.configure(sync_interval=0.5)
    job = lab.submit(python(SAVING), **runtime)
    until((stored := lab.home.runs / job.id / "workspace/last.pt").exists)
    lab.printed(lab.release(job), "saving")
    assert "last.pt is not in the copy (it is open" in lab.cli("get", job.id, tmp_path).stderr
    assert stored.read_text() == "whole"
    lab.kill_supervisor(job)
    assert lab.succeeded(job).logs().endswith("resumed from whole\n")
    assert job.read("recovered/attempt-1/workspace/last.pt") == b"only half of it\n"
    assert "half-written" in job.manifest().notices[-1]


def test_get_copies_odd_names_and_goes_on_after_a_cut(lab, tmp_path, monkeypatch):
    job = lab.run(python("import os; open(b'caf\\xe9 %41+', 'wb').write(os.urandom(9_000_000))"))
    real, offsets = download.read_file, []

    def cut_once(*arguments, **part):
        offsets.append(part.get("offset", 0))
        for chunk in real(*arguments, **part):
            yield chunk
            if len(offsets) == 1:
                raise Unreachable("the connection broke")

    monkeypatch.setattr(download, "read_file", cut_once)
    name = os.fsdecode(b"workspace/caf\xe9 %41+")
    copied = (job.get(tmp_path, "workspace/") / name).read_bytes()
    assert (copied, offsets[1] > 0) == ((lab.home.runs / job.id / name).read_bytes(), True)


def test_results_outside_the_kept_folders_are_kept_and_named(lab, podman):
    script = (
        "mkdir -p /tmp/x ../checkpoints ../empty ~/.cache/x; "
        "echo 1 | tee /tmp/x/model.pt /tmp/a.lock ../checkpoints/a ~/model ~/.cache/x/y"
    )
    manifest = lab.run(script, **podman).manifest()
    assert sorted(manifest.results.hashes) == [
        "elsewhere/home/model",
        "elsewhere/parent/checkpoints/a",
        "elsewhere/tmp/x/model.pt",
    ]
    (notice,) = manifest.notices
    assert notice.startswith("what it wrote to ../checkpoints, /tmp/x")


def test_a_bug_is_fixed_and_the_job_goes_on_from_a_picked_checkpoint(lab, tmp_path):
    script = """
        import json, os, sys
        step = json.load(open(sys.argv[1]))["step"] if sys.argv[1:] else 0
        for step in range(step + 1, 5):
            json.dump({"step": step}, open(f"e{step}.ckpt", "w"))
            os.symlink(os.path.abspath(f"e{step}.ckpt"), "new")
            os.replace("new", "last")
            print("step", step)
            assert step != BAD
    """
    resume = {"if_exists": "last", "args": ["{checkpoint}"]}
    job_file = json.dumps({"command": "python3 train.py", "resume": resume})
    write(tmp_path, {"train.py": script.replace("BAD", "3"), "fetchml.yaml": job_file})
    id = lab.cli("submit", tmp_path).stdout.strip()
    lab.cli("wait", id, code=1)
    *_, newest = lab.cli("checkpoints", id).stdout.splitlines()
    assert newest.split()[:3] == ["*", "workspace/e3.ckpt", "whole"]
    assert (lab.home.runs / id / "workspace/last").read_text() == '{"step": 3}'
    write(tmp_path, {"train.py": script.replace("BAD", "None")})
    for picked, steps in (([], [4]), (["--from", "e1.ckpt"], [2, 3, 4])):
        new = lab.cli("rerun", id, "--resume", *picked, "--code", ".", cwd=tmp_path).stdout.strip()
        assert lab.succeeded(lab.client.get_job(new)).logs() == "".join(
            f"step {n}\n" for n in steps
        )


def test_a_job_is_stopped_at_its_disk_limit(lab):
    script = 'head -c 3000000 /dev/zero | tee a > "$TMPDIR/b"; sleep 600'
    manifest = lab.submit(script, resources={"disk": "5MB"}).wait(60)
    assert (manifest.state, manifest.reason) == ("failed", "out_of_disk")
    assert "its disk is 5 MB" in manifest.message


@pytest.mark.slow
def test_backups_are_regular_and_a_failure_shows_in_status(lab, tmp_path):
    lab.configure(backup={"to": str(tmp_path / "backups"), "every": "1s"})
    until(lambda: list(tmp_path.glob("backups/*/backups/*.json")))
    (tmp_path / "file").touch()
    lab.configure(backup={"to": str(tmp_path / "file/backups")})
    (problem,) = until(lambda: lab.client.status()["problems"])
    assert "file/backups failed" in problem


@pytest.mark.slow
def test_a_home_in_object_storage_is_used_backed_up_and_restored(s3, tmp_path):
    s3.client.put_object(Bucket="lab", Key="data/set/rows.csv", Body=b"1,2\n")
    script = 'cp data/set/rows.csv "$FETCH_ML_RESULTS_DIR"; env; cat /proc/$PPID/environ'
    (tmp_path / "fetchml.yaml").write_text(
        json.dumps(
            {"shell": script, "snapshot": {"source": "s3://lab/data", "at": "data"}, "code": None}
        )
    )
    with Lab(tmp_path / "old", storage=s3.address).up("--cpus", 1) as old:
        id = old.cli("submit", tmp_path / "fetchml.yaml").stdout.strip()
        old.cli("wait", id)
        assert not (old.home.runs / id / "results/rows.csv").exists()
        old.cli("get", id, tmp_path / "copy")
        assert (tmp_path / "copy/results/rows.csv").read_text() == "1,2\n"
        assert SECRET not in old.cli("logs", id).stdout
        assert not [
            p for p in old.ray_processes() if SECRET in str(p.as_dict(["environ", "cmdline"]))
        ]
        old.cli("move-storage")
        old.cli("backup", "s3://lab/backups")
    new = Lab(tmp_path / "new")
    assert "1 job of the backup" in new.cli("restore", "s3://lab/backups").stderr
    s3.kill()
    with new.up("--cpus", 1):
        new.cli("verify", id)
        assert new.succeeded(new.client.rerun(id)).read("results/rows.csv") == b"1,2\n"


@pytest.mark.slow
def test_a_driver_starts_on_a_full_disk_and_rm_frees_it(small_disk):
    home = small_disk / "home"

    def fill():
        with suppress(OSError), (home / "filler").open("ab", buffering=0) as stream:
            while True:
                stream.write(bytes(4096))

    with Lab(small_disk, min_free_disk="10MB").up("--cpus", 1) as lab:
        job = lab.submit('cat /dev/zero > "$FETCH_ML_RESULTS_DIR/model"')
        job.wait(90)
        for command in ("restart", "down", "up"):
            fill()
            lab.cli(command)
        lab.cli("rm", "--force", job.id)
        until(lambda: shutil.disk_usage(home).free > 40 * 2**20)
        lab.run("true")
