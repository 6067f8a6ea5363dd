"""The users of a storm: what they submit, and what they were told of it."""

import hashlib
import os
import threading
from pathlib import Path

from fetchml_ray import JobSpec
from tests.chaos.cluster import CPUS, MEMBERS, NAMES, patiently
from tests.lab import write
from tests.projects import wheel

_WITNESS = Path(__file__).with_name("witness.py").read_bytes()
_DECK = ["jobs"] * 4 + ["gang"] * 3 + ["chain"] * 2 + ["sweep", "packages", "rerun"]
SEARCH_TRIALS = 40


class Workload:
    def __init__(self, cluster, chance, seconds=None):
        """With `seconds`, all are plain jobs of that length."""
        self._cluster, self._chance, self._seconds = cluster, chance, seconds
        self._deck, self._projects, self._lock = [], 0, threading.Lock()
        self.jobs, self.sweeps = {}, {}
        """By each id that was returned, what was asked for."""

    @property
    def size(self):
        return len(self.jobs) + sum(len(each["grid"]) for each in list(self.sweeps.values()))

    def submit_next(self):
        if not self._deck:
            self._deck = ["jobs"] if self._seconds else self._chance.sample(_DECK, len(_DECK))
        getattr(self, f"_{self._deck.pop()}")()

    def submit_urgent(self):
        """Returns a job that needs most of a node, and may stop others for that."""
        keys = {"priority": 2, "preemptible": False, "resources": {"cpus": CPUS - 1, "gpus": 2}}
        return self._submit("urgent", "admin", seconds=1, **keys)

    def submit_search(self):
        """Many short trials on one node, whose supervisors are reused. They cost least to run."""
        keys = {"queue": "search", "priority": 1, "only_nodes": [self._chance.choice(NAMES)]}
        keys |= {"runtime": "process", "resources": {}, "tracking": {}, "preemptible": True}
        grid = [each / 50 for each in self._chance.sample(range(1, 60), SEARCH_TRIALS)]
        self._start_sweep("search trial", "admin", grid, keys, reuse_supervisors=True)

    def _jobs(self):
        user, project = self._user(), self._project()
        for _ in range(3):
            self._submit("plain", user, project)

    def _gang(self):
        self._submit("gang", self._user(), nodes=self._chance.choice([2, 2, 3]))

    def _chain(self):
        user = self._user()
        first = self._submit("chain", user)
        second = self._submit("chain", user, inputs=[f"{first}:earlier"])
        self._submit("chain", user, **{self._chance.choice(["after", "after_any"]): [second]})

    def _packages(self):
        version = str(self._chance.randint(1, 3))
        self._submit("packages", "admin", self._project(version))

    def _rerun(self):
        if plain := [id for id, plan in list(self.jobs.items()) if plan["kind"] == "plain"]:
            plan = self.jobs[earlier := self._chance.choice(plain)]
            client = self._cluster.client(plan["user"])
            submission = patiently(lambda: client.prepare_rerun(earlier, False, {}))
            (job,) = patiently(lambda: client.send(submission))
            self.jobs[job.id] = plan | {"kind": "rerun"}

    def _sweep(self):
        grid = [each / 10 for each in self._chance.sample(range(1, 50), 4)]
        self._start_sweep("trial", self._user(), grid, {}, max_parallel=2)

    def _start_sweep(self, kind, user, grid, job_keys, **keys):
        spec, plan = self._spec(kind, user, self._project(), failures=0, **job_keys)
        keys |= {"metric": "score", "mode": "max", "key": os.urandom(8).hex(), "warn": False}
        sweep = patiently(lambda: self._cluster.client(user).sweep(spec, {"seconds": grid}, **keys))
        self.sweeps[sweep.id] = plan | {"grid": grid}

    def _submit(self, kind, user, project=None, **keys):
        spec, plan = self._spec(kind, user, project or self._project(), **keys)
        key = os.urandom(8).hex()
        job = patiently(lambda: self._cluster.client(user).submit(spec, key=key))
        self.jobs[job.id] = plan
        return job.id

    def _user(self):
        return self._chance.choice(["admin", "admin", "admin", *MEMBERS])

    def _project(self, package=None):
        """Returns a new folder, and what a job that runs from it should find."""
        with self._lock:
            self._projects += 1
            version = str(self._projects)
        files, data = {"witness.py": _WITNESS, "version": version}, {}
        if package:
            name = f"stamp-{package}-py3-none-any.whl"
            files |= {name: wheel("stamp", package, f"VERSION = {package!r}")}
            files |= {"requirements.txt": f"./{name}\n"}
        if self._chance.random() < 0.2:
            files["data/table"] = table = os.urandom(50_000)
            data = {"table": hashlib.sha256(table).hexdigest()}
        folder = write(self._cluster.folder / "projects" / version, files)
        return folder, {"code": version, "package": package, "data": data}

    def _spec(self, kind, user, project, failures=None, seconds=None, **keys):
        (folder, contents), pick = project, self._chance.choice
        spec = JobSpec(
            **{
                "code": folder,
                "name": kind,
                "command": ["python3", *["-S"] * (not contents["package"]), "witness.py"],
                "params": {
                    "seconds": seconds
                    or self._seconds
                    or pick([0.1, 0.5, 1, 2, 2, 4, 4, 8, 8, 15, 30]),
                    "failures": pick([0] * 10 + [1, 1000]) if failures is None else failures,
                    "stubborn": pick([0, 1]),
                    "size": pick([1000, 1000, 30_000, 300_000]),
                },
                "resources": {"gpus": pick([0, 0, 0, 0, 0.5, 0.5, 1])},
                "runtime": pick(["podman", "process", "process"]) if user == "admin" else "podman",
                "snapshot": "./data" if contents["data"] else None,
                "mounts": [
                    {"source": self._cluster.evidence.folder, "at": "evidence", "writable": True}
                ],
                "metrics": {"patterns": {"score": r"score: (\S+)"}},
                "tracking": {"mlflow": not self._seconds and self._chance.random() < 0.2},
                "retries": pick([0, 1]),
                "preemptible": self._chance.random() < 0.8,
                "stop": {"grace": 1},
                **keys,
            }
        )
        return spec, contents | {
            "kind": kind,
            "user": user,
            "params": spec.params,
            "nodes": spec.nodes or 1,
            "cpus": spec.resources.cpus or 1,
            "gpus": spec.resources.gpus,
            "retries": spec.retries,
            "preemptible": spec.preemptible,
            "mlflow": bool(spec.tracking.mlflow),
            "input": next((each.job for each in spec.inputs), None),
            "after": list(spec.after),
            "after_any": list(spec.after_any),
        }
