"""Upgrades a busy cluster from the release to the working tree, in place.

`python -m tests.compatibility.upgrade` needs podman and the release's commit. Both versions borrow
their dependencies from this Python. Every command is the real program of one version or the other.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack
from pathlib import Path

from tests.compatibility import RELEASE
from tests.conftest import docker_service
from tests.lab import BIN, ROOT, Lab, containers_of, is_alive, processes_of, until, write
from tests.projects import copy_of_package, git, installed

RUNTIMES = ("podman", "process", "docker")
COUNTING = {
    "fetchml.yaml": """\
        command: sh count.sh
        stop: {grace: 1}
        metrics: {patterns: {lines: 'counted (\\S+)'}}
        """,
    "count.sh": """\
        n=0
        echo early > "$FETCH_ML_RESULTS_DIR/early"
        until [ -e "$TMPDIR/go" ]; do n=$((n + 1)); echo "line $n"; sleep 0.2; done
        echo "$n" > "$FETCH_ML_RESULTS_DIR/count"
        echo changed > made-here
        echo "counted $n"
        """,
}
"""A job that prints all through the upgrade, so that a gap or a repeat in its log shows."""
QUICK = {
    "fetchml.yaml": """\
        command: sh train.sh {lr}
        params: {lr: 1}
        snapshot: ./data
        metrics: {patterns: {loss: 'loss: (\\S+)'}}
        """,
    "data/words": "data\n",
    "train.sh": 'cat data/words; echo "loss: $1"; echo "$1" > "$FETCH_ML_RESULTS_DIR/model"\n',
}


def expect(what, found, wanted):
    assert found == wanted, f"{what}: expected {wanted!r:.2000}, got {found!r:.2000}"


def files_of(package):
    found = (file for file in package.rglob("*") if file.is_file())
    return {f.relative_to(package): f.read_bytes() for f in found if "__pycache__" not in f.parts}


class Upgrade:
    """The lab's program is upgraded. `old_program` stays at the release."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.lab = folder, cleanup, Lab(folder)
        self.counting = write(folder / "counting", COUNTING)
        self.quick = write(folder / "quick", QUICK)

    def old(self, *arguments, **options):
        return self.ask(*arguments, program=self.old_program, **options)

    def ask(self, *arguments, **options):
        out = self.lab.cli(*arguments, **options).stdout
        return json.loads(out) if "--json" in arguments else out

    def install_the_release(self):
        archive = self.folder / "release.tar"
        git(ROOT, "archive", f"--output={archive}", RELEASE)
        shutil.unpack_archive(archive, self.folder / "release")
        self.lab.program = installed(self.folder / "cluster", self.folder / "release")
        self.old_program = installed(self.folder / "client", self.folder / "release")

    def start_its_cluster(self):
        self.cleanup.enter_context(docker_service(self.folder / "docker.sock"))
        self.cleanup.callback(self.lab.cli, "down", "--force")
        self.lab.up("--cpus", 5)
        self.before = self.old("status", "--json")

    def start_jobs(self):
        """Five take every CPU, and so the sixth waits."""
        self.follower = self.lab.start(
            "run", self.counting, "--name", "followed", program=self.old_program
        )
        self.cleanup.callback(self.follower.kill)
        for name, runtime in {**{r: r for r in RUNTIMES}, "doomed": "podman"}.items():
            self.old("submit", self.counting, "--name", name, "--runtime", runtime)
        until(
            lambda: len(self.old("ls", "--state", "running", "--json")) == 5,
            what=lambda: self.old("ls"),
        )
        self.running = {job["name"]: job["id"] for job in self.old("ls", "--json")}
        for name, id in self.running.items():
            until(lambda id=id: "line 1\n" in self.old("logs", id), what=name.__str__)
        self.attempts = {
            name: self.old("show", id, "--json")["attempts"] for name, id in self.running.items()
        }
        self.waiting = self.old("submit", self.quick).strip()
        expect("the sixth job", self.old("show", self.waiting, "--json")["state"], "queued")

    def install_the_working_tree_over_it(self):
        source, venv = copy_of_package(self.folder / "working-tree"), self.folder / "cluster"
        install = [BIN / "uv", "pip", "install", "-q", "--no-deps", "--reinstall"]
        subprocess.run([*install, "--python", venv, source], check=True)
        (package,) = venv.glob("lib/*/site-packages/fetchml_ray")
        found, wanted = files_of(package), files_of(source / "fetchml_ray")
        differing = {str(name) for name, _ in found.items() ^ wanted.items()}
        expect("installed files that are not the working tree's", differing, set())

    def restart_the_driver(self):
        self.lab.cli("restart")
        status = self.ask("status", "--json")
        assert status["driver_pid"] != self.before["driver_pid"], "the old driver still runs"
        expect("the driver's version", status["version"], self.ask("--version").strip())
        expect("the driver's address", status["address"], self.before["address"])
        expect("the driver's problems", status["problems"], [])
        states = {job["id"]: job["state"] for job in self.ask("ls", "--json")}
        wanted = {**dict.fromkeys(self.running.values(), "running"), self.waiting: "queued"}
        expect("the jobs' states", states, wanted)

    def see_that_logs_still_grow(self):
        for name, id in self.running.items():
            seen = len(self.ask("logs", id))
            until(lambda id=id, seen=seen: len(self.ask("logs", id)) > seen, what=name.__str__)

    def cancel_an_old_job(self):
        id = self.running["doomed"]
        self.ask("cancel", id)
        self.ended("doomed", "cancelled")
        expect("what is left of it", processes_of(id) + containers_of(id), [])

    def see_the_waiting_job_run(self):
        self.ask("wait", self.waiting, "--timeout", 120)
        expect("its log", self.ask("logs", self.waiting), "data\nloss: 1\n")

    def let_the_old_jobs_finish(self):
        (node,) = self.before["nodes"]
        for name in (*RUNTIMES, "followed"):
            id, copy = self.running[name], self.folder / "got" / name
            Path(node["work_dir"], "attempts", f"{id}.1", "tmp", "go").touch()
            job = self.ended(name, "succeeded")
            if name in RUNTIMES:
                expect(f"the runtime of {name}", job["runtime"], name)
            self.ask("get", id, copy)
            self.ask("verify", id)
            count = int((copy / "results/count").read_text())
            log = "".join(f"line {n + 1}\n" for n in range(count)) + f"counted {count}\n"
            expect(f"the log of {name}", self.ask("logs", id), log)
            expect(f"the metrics of {name}", job["metrics"], {"lines": count})
            kept = ["results/count", "results/early", "workspace/made-here"]
            expect(f"the files of {name}", sorted(job["results"]["hashes"]), kept)
            expect(f"what is left of {name}", processes_of(id) + containers_of(id), [])

    def ended(self, name, state):
        """The job's manifest, once it has ended so in the attempt that the release started."""
        self.ask("wait", self.running[name], "--timeout", 120, code=None)
        job = self.ask("show", self.running[name], "--json")
        expect(f"the state of {name} ({job['message']})", job["state"], state)
        now, then = (
            [(attempt["number"], attempt["placed_at"]) for attempt in attempts]
            for attempts in (job["attempts"], self.attempts[name])
        )
        expect(f"the attempts of {name}", (len(now), now), (1, then))
        return job

    def see_the_old_follower_end(self):
        out, err = self.follower.communicate(timeout=120)
        expect(f"the exit code of `run`, which said {err!r}", self.follower.returncode, 0)
        expect("what `run` printed", out, self.ask("logs", self.running["followed"]))

    def use_the_old_commands(self):
        old, copy = self.old, self.folder / "got" / "by-old-client"
        write(self.quick, {"new-file": "so that there is something to upload"})
        ids = [old("submit", self.quick, "--runtime", runtime).strip() for runtime in RUNTIMES]
        old("wait", *ids, "--timeout", 120)
        expect("logs", [old("logs", id) for id in ids], ["data\nloss: 1\n"] * len(ids))
        expect("run", old("run", self.quick, "--param", "lr=2"), "data\nloss: 2\n")
        old("get", ids[0], copy)
        expect("get", (copy / "results/model").read_text(), "1\n")
        expect("show --json", old("show", ids[0], "--json")["metrics"], {"loss": 1})
        doomed = old("submit", self.counting).strip()
        old("cancel", doomed)
        old("wait", doomed, "--timeout", 120, code=1)
        expect("cancel", old("show", doomed, "--json")["state"], "cancelled")
        search = ["--grid", "lr=2,1", "--metric", "loss", "--mode", "min"]
        sweep = old("sweep", self.quick, *search).strip()
        old("wait", sweep, "--timeout", 120)
        trials = old("show", sweep, "--json")["trials"]
        expect("sweep", [trial["params"] for trial in trials], [{"lr": 1}, {"lr": 2}])
        for command, text in {
            ("ls",): ids[0],
            ("ls", "--sweeps"): sweep,
            ("show", ids[0]): "succeeded",
            ("show", sweep): trials[0]["id"],
            ("diff", ids[0], doomed): "count.sh",
            ("status",): self.before["nodes"][0]["name"],
        }.items():
            assert text in (out := old(*command)), f"{command} does not mention {text}:\n{out}"

    def use_the_old_python_api(self):
        token = (self.lab.home.path / "token").read_text().strip()
        script = Path(__file__).with_name("old_client.py")
        self.lab.cli(
            *("-I", script, self.quick, self.folder / "got" / "by-old-python"),
            program=self.old_program.with_name("python"),
            variables={"FETCH_ML_ADDRESS": self.before["address"], "FETCH_ML_TOKEN": token},
        )

    def stop_the_cluster(self):
        processes = self.lab.ray_processes()
        self.lab.cli("down")
        until(lambda: not any(map(is_alive, processes)), 30, lambda: "Ray outlived `down`")


STEPS = (
    Upgrade.install_the_release,
    Upgrade.start_its_cluster,
    Upgrade.start_jobs,
    Upgrade.install_the_working_tree_over_it,
    Upgrade.restart_the_driver,
    Upgrade.see_that_logs_still_grow,
    Upgrade.cancel_an_old_job,
    Upgrade.see_the_waiting_job_run,
    Upgrade.let_the_old_jobs_finish,
    Upgrade.see_the_old_follower_end,
    Upgrade.use_the_old_commands,
    Upgrade.use_the_old_python_api,
    Upgrade.stop_the_cluster,
)


def main():
    if not shutil.which("podman"):
        sys.exit("this needs podman; .ci/run shows how to set that up")
    folder = Path(tempfile.mkdtemp(prefix="fetchml-upgrade-"))
    with ExitStack() as cleanup:
        upgrade = Upgrade(folder, cleanup)
        for step in STEPS:
            print(name := step.__name__.replace("_", " "), flush=True)
            try:
                step(upgrade)
            except Exception as error:
                traceback.print_exc()
                sys.exit(f"FAILED to {name}: {error}\nThe home, with driver.log, is in {folder}.")
    shutil.rmtree(folder)
    print(f"the upgrade from {RELEASE} lost nothing")


if __name__ == "__main__":
    main()
