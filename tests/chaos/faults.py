"""The faults of a storm. Each mends what it broke, and returns whether it really hit.

Where one sleeps, the length of the outage is what it tests.
"""

import fcntl
import os
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.chaos.cluster import NAMES, NODE_TIMEOUT_S, patiently
from tests.hosts import send
from tests.lab import is_alive, processes_of, until

_WORKERS = NAMES[1:]
_PAST_THE_LEASE_S = NODE_TIMEOUT_S + 20
_LONG_WORK_TIMEOUT_S = 150
_COVERED_AFTER_S = 6
"""The kernel can end a frozen job only once its keeper has learnt of the job's process groups."""


@dataclass
class Strike:
    """One fault as it happened."""

    kind: str
    host: str | None
    began: float = field(default_factory=time.time)
    ended: float | None = None
    hit: bool = False
    detail: str = ""
    job: str | None = None
    """The job that it was aimed at."""
    fatal: bool = False
    """It may cost that job its attempt, or with no job, any attempt on its host."""
    driver_away: bool = False
    """It may cost workers' attempts their leases, if it lasts for `node_timeout`."""


@contextmanager
def _frozen(processes):
    send(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        send(processes, signal.SIGCONT)


class Faults:
    def __init__(self, cluster, workload, chance):
        self._cluster, self._workload, self._chance = cluster, workload, chance
        self._upgrades, self.problems = 0, []

    def kill_supervisor(self, strike):
        return self._kill_beside_a_job(strike, self._cluster.supervisor_of)

    def kill_keeper(self, strike):
        return self._kill_beside_a_job(strike, self._cluster.keeper_of)

    def cancel(self, strike):
        queued = self._cluster.client().connection.glance("jobs?state=queued&limit=1") or []
        ids = [run.job for run in self._cluster.evidence.live()] + [job["id"] for job in queued]
        if not ids:
            return False
        strike.job = self._chance.choice(ids)
        post = self._cluster.client().connection.post
        return patiently(lambda: post("cancel", ids=[strike.job], user="admin", force=True))

    def preempt(self, strike):
        """It has hit if another job was told to make room by the time that this one starts."""
        client, strike.job = self._cluster.client(), self._workload.submit_urgent()
        seen, end = set(), time.monotonic() + 30
        while time.monotonic() < end and strike.job not in seen:
            seen |= {run.job for run in self._cluster.evidence.live()}
            time.sleep(0.5)
        events = (patiently(lambda id=id: client.get_job(id).events()) for id in seen)
        return any(
            event.kind == "stopping" and "room" in event.message
            for each in events
            for event in each
            if event.at.timestamp() > strike.began
        )

    def kill_agent(self, strike):
        agents = self._cluster.processes(strike.host, "ray::Agent")
        send(agents, signal.SIGKILL)
        return agents

    def kill_driver(self, strike):
        if driver := self._cluster.driver():
            strike.driver_away = True
            driver.kill()
            until(lambda: self._cluster.status()["driver_pid"] != driver.pid)
        return driver

    def kill_raylet(self, strike):
        """The worker starts Ray again by itself."""
        raylets, strike.fatal = self._cluster.processes(strike.host, "raylet "), True
        send(raylets, signal.SIGKILL)
        until(lambda: not any(map(is_alive, raylets)) and self._cluster.is_up(strike.host), 240)
        return raylets

    def power_off_worker(self, strike):
        if not self._runs_on(strike.host):
            return False
        strike.fatal = True
        self._cluster.power_off(strike.host)
        time.sleep(self._chance.choice([1, 1, _PAST_THE_LEASE_S]))
        self._cluster.power_on(strike.host)
        return True

    def power_off_head(self, strike):
        with self._long_leases():
            if not any(map(self._runs_on, _WORKERS)):
                return False
            strike.fatal, strike.began = True, time.time()
            self._cluster.power_off("head")
            self.problems += [f"`up` failed: {each}" for each in self._cluster.power_on("head")]
        return True

    def upgrade(self, strike):
        """The new version's launches and outcomes have a field that no earlier one knows."""
        cluster, self._upgrades = self._cluster, self._upgrades + 1
        with self._long_leases():
            old = cluster.status()["version"]
            if not cluster.evidence.live():
                return False
            new = strike.detail = f"{old.partition('+')[0]}+{self._upgrades}"
            cluster.edit("__init__.py", f'"{old}"', f'"{new}"')
            for name in ("Launch", "Outcome"):
                anchor = f'    @classmethod\n    def decode(cls, text: str | bytes) -> "{name}"'
                added = f"    added_{self._upgrades}: int = 1\n\n"
                cluster.edit("protocol/launch.py", anchor, added + anchor)
            cluster.compile()
            strike.began = time.time()
            cluster.hosts.head.cli("restart")
            assert cluster.status()["version"] == new, "the old driver still runs"
        return True

    def cut_briefly(self, strike):
        return self._obstruct(strike, self._chance.uniform(2, 6))

    def cut_past_the_lease(self, strike):
        strike.fatal = bool(self._runs_on(strike.host))
        return strike.fatal and self._obstruct(strike, _PAST_THE_LEASE_S)

    def slow_link(self, strike):
        """Renewals wait behind transfers, so a lease may run out."""
        strike.fatal = True
        return self._obstruct(strike, 12, self._chance.choice(["200kbit", "1mbit"]))

    def freeze_job(self, strike):
        """With its keeper and its container's monitor."""
        if not (run := self._aim(strike)):
            return False
        with _frozen(processes := {*processes_of(run.job), self._cluster.keeper_of(run)} - {None}):
            time.sleep(self._chance.uniform(2, 8))
        return processes

    def freeze_supervisor(self, strike):
        supervisor = (run := self._aim(strike)) and self._cluster.supervisor_of(run)
        return self._freeze([supervisor] if supervisor else [])

    def freeze_service(self, strike):
        names = ["raylet ", "ray::Agent", *["ray::Driver", "gcs_server "] * (strike.host == "head")]
        strike.detail, strike.driver_away = self._chance.choice(names), strike.host == "head"
        return self._freeze(self._cluster.processes(strike.host, strike.detail))

    def freeze_worker(self, strike):
        """For longer than the lease, with those of its jobs that the kernel can end."""
        cluster, runs = self._cluster, self._runs_on(strike.host)
        if not (old := {run.job for run in runs if run.first < time.time() - _COVERED_AFTER_S}):
            return False
        strike.fatal = True
        contained = [each for run in runs if run.job in old for each in self._processes_in(run)]
        with _frozen([*cluster.processes(strike.host), *contained]):
            for run in cluster.evidence.runs():
                if run.host == strike.host and run.job not in old and run.last > strike.began - 1:
                    send(filter(None, [cluster.keeper_of(run)]), signal.SIGCONT)
            time.sleep(_PAST_THE_LEASE_S)
        return True

    def fill_disk(self, strike):
        """What is freed meanwhile is taken too. A task that starts on a full disk may be lost."""
        filler, end = self._cluster.labs[strike.host].home.path / "filler", time.monotonic() + 7
        strike.fatal, strike.driver_away = True, strike.host == "head"
        try:
            with filler.open("wb", buffering=0) as stream:
                while time.monotonic() < end:
                    with suppress(OSError):
                        while stream.write(bytes(1 << 20)):
                            pass
                    time.sleep(0.2)
        finally:
            filler.unlink()
        return True

    def hang_engine(self, strike):
        """Holds the lock of podman's store, for which every podman command waits without end."""
        path = self._cluster.labs[strike.host].folder / "store/storage.lock"
        device, inode = path.stat().st_dev, path.stat().st_ino
        name = f" {os.major(device):02x}:{os.minor(device):02x}:{inode} "
        with path.open("r+") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            time.sleep(seconds := self._chance.choice([10, 10, 35, 70]))
            strike.detail, strike.fatal = f"{seconds} s", seconds > 60
            locks = Path("/proc/locks").read_text().splitlines()
            return any("->" in line and name in line for line in locks)

    def kill_storage(self, _):
        storage = self._cluster.storage
        if not (self._is_storing() and self._cluster.evidence.live()):
            return False
        storage.kill()
        time.sleep(self._chance.uniform(4, 12))
        storage.start()
        return True

    def freeze_storage(self, _):
        if not (self._is_storing() and self._cluster.evidence.live()):
            return False
        return self._freeze([psutil.Process(self._cluster.storage.pid)], 12)

    def kill_mlflow(self, _):
        send(processes := self._mlflow(), signal.SIGKILL)
        return processes

    def freeze_mlflow(self, _):
        return self._freeze(self._mlflow(), 20)

    @contextmanager
    def _long_leases(self):
        """Work on the head may take longer than the storm's short lease, so that is raised first."""
        self._cluster.configure(node_timeout=_LONG_WORK_TIMEOUT_S)
        try:
            self._cluster.status()
            time.sleep(NODE_TIMEOUT_S / 4)
            yield
        finally:
            self._cluster.configure(node_timeout=NODE_TIMEOUT_S)

    def _mlflow(self):
        with suppress(FileNotFoundError):
            return self._cluster.hosts.head.mlflow_processes()
        return []

    def _is_storing(self):
        return self._cluster.hosts.head.settings["storage"]

    def _runs_on(self, host):
        return [run for run in self._cluster.evidence.live() if run.host == host]

    def _processes_in(self, run):
        found = []
        for process in processes_of(run.job):
            with suppress(psutil.Error):
                if process.environ().get("FETCH_ML_NODE_RANK") == str(run.rank):
                    found.append(process)
        return found

    def _aim(self, strike):
        if not (live := self._cluster.evidence.live()):
            return None
        run = self._chance.choice(live)
        strike.job, strike.host = run.job, run.host
        return run

    def _kill_beside_a_job(self, strike, find):
        if process := (run := self._aim(strike)) and find(run):
            strike.fatal = True
            send([process], signal.SIGKILL)
        return process

    def _freeze(self, processes, longest_s=8):
        with _frozen(processes):
            time.sleep(self._chance.uniform(longest_s / 3, longest_s) if processes else 0)
            return any(map(is_alive, processes))

    def _obstruct(self, strike, seconds, rate=None):
        way = self._chance.choice(["both", "to it", "from it"])
        strike.detail = f"{way} {rate or ''}".strip()
        with self._cluster.network.obstructed(NAMES.index(strike.host), way, rate) as count:
            time.sleep(seconds)
            return count()


class Kind(NamedTuple):
    strike: Callable
    cards: int
    """How often it is in one deck."""
    hosts: tuple = (None,)
    needs: tuple = ()
    """What no other fault may be playing with meanwhile. `{}` stands for its host."""


KINDS = {
    "killed supervisor": Kind(Faults.kill_supervisor, 7),
    "killed keeper": Kind(Faults.kill_keeper, 7),
    "cancel": Kind(Faults.cancel, 5),
    "preemption": Kind(Faults.preempt, 2, needs=("urgent job",)),
    "killed agent": Kind(Faults.kill_agent, 2, NAMES),
    "killed driver": Kind(Faults.kill_driver, 1, ("head",), ("head",)),
    "killed raylet": Kind(Faults.kill_raylet, 1, _WORKERS, ("{}",)),
    "death of a worker": Kind(Faults.power_off_worker, 1, _WORKERS, ("{}", "disk of {}")),
    "death of the head": Kind(Faults.power_off_head, 1, ("head",), ("head", "disk of head")),
    "upgrade": Kind(Faults.upgrade, 1, ("head",), ("head", "disk of head")),
    "short cut": Kind(Faults.cut_briefly, 3, _WORKERS, ("link of {}",)),
    "long cut": Kind(Faults.cut_past_the_lease, 1, _WORKERS, ("link of {}",)),
    "slow link": Kind(Faults.slow_link, 2, _WORKERS, ("link of {}",)),
    "frozen job": Kind(Faults.freeze_job, 2, needs=("freezing",)),
    "frozen supervisor": Kind(Faults.freeze_supervisor, 2, needs=("freezing",)),
    "frozen service": Kind(Faults.freeze_service, 2, NAMES, ("{}",)),
    "frozen worker": Kind(Faults.freeze_worker, 1, _WORKERS, ("{}", "freezing")),
    "full disk of a worker": Kind(Faults.fill_disk, 2, _WORKERS, ("disk of {}",)),
    "full disk of the head": Kind(Faults.fill_disk, 1, ("head",), ("disk of head",)),
    "hung engine": Kind(Faults.hang_engine, 2, NAMES, ("engine",)),
    "killed storage": Kind(Faults.kill_storage, 1, needs=("storage",)),
    "frozen storage": Kind(Faults.freeze_storage, 1, needs=("storage",)),
    "killed MLflow": Kind(Faults.kill_mlflow, 1, needs=("MLflow",)),
    "frozen MLflow": Kind(Faults.freeze_mlflow, 1, needs=("MLflow",)),
}
