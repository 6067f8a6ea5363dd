"""The cluster of a storm: three hosts, and a fourth machine with the users and object storage.

Each host has its own small disk, podman store and network, so a fault of one is not a fault of all.
"""

import json
import logging
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from fetchml_ray.client.client import Client
from fetchml_ray.client.connection import Connection
from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.home import Home
from tests.chaos.evidence import Evidence
from tests.hosts import Hosts, send
from tests.lab import command_of, until, write
from tests.network import Network
from tests.projects import copy_of_package, installed
from tests.s3 import S3Server

NAMES = ("head", "worker", "worker2")
MEMBERS = ("member1", "member2")
CPUS, GPUS, NODE_TIMEOUT_S = 4, 2, 20
_OFFICE, _DISK, _PATIENCE_S = 3, "400m", 240


def patiently(request):
    """Tries again as a user would, while the driver or its storage is away or its disk is full."""
    end, told = time.monotonic() + _PATIENCE_S, set()
    while True:
        try:
            return request()
        except (FetchError, OSError) as error:
            if time.monotonic() > end:
                raise
            if str(error) not in told:
                told.add(str(error))
                print(f"        a request is refused, and tried again: {error}")
            time.sleep(0.5)


class Cluster:
    def __init__(self, folder):
        self.folder, self._configuring, self._clients = folder, threading.Lock(), {}
        self._program = installed(folder / "venv", copy_of_package(folder / "source"))
        (self.package,) = folder.glob("venv/lib/*/site-packages/fetchml_ray")
        self.compile()

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            self.network = stack.enter_context(Network(len(NAMES) + 1))
            for name in NAMES:
                stack.enter_context(self._small_disk(name))
            stack.enter_context(self.network.entered(_OFFICE))
            self.storage = stack.enter_context(
                S3Server(write(self.folder / "storage", {}), f"192.0.2.{_OFFICE + 1}")
            )
            stack.callback(self._unmount_stores)
            self.hosts = stack.enter_context(Hosts(self.network, self.folder))
            self.labs = dict(zip(NAMES, self.hosts.labs, strict=True))
            stack.callback(lambda: [self.keep_logs(name) for name in NAMES])
            self._start()
            yield self

    def edit(self, file, old, new):
        """Changes the code that all hosts have installed."""
        path = self.package / file
        assert old in path.read_text(), f"{file} no longer has {old!r}"
        write(self.package, {file: path.read_text().replace(old, new, 1).encode()})

    def compile(self):
        python = self._program.with_name("python")
        subprocess.run([python, "-m", "compileall", "-q", self.package], check=True)

    def configure(self, **changes):
        head = self.hosts.head
        with self._configuring:
            head.settings |= changes
            text = json.dumps(head.settings)
            patiently(lambda: write(head.home.path, {head.home.settings.name: text}))

    def client(self, user="admin"):
        return self._clients[user]

    def processes(self, host, named=""):
        found = self.network.processes(NAMES.index(host))
        return [each for each in found if command_of(each).startswith(named)]

    def is_up(self, host):
        return bool(self.processes(host, "raylet "))

    def power_off(self, host):
        """All stop before any dies, so that none sees another go."""
        send(self.processes(host), signal.SIGSTOP)
        self.hosts.power_off(NAMES.index(host))
        self.keep_logs(host)

    def power_on(self, host):
        """Returns the errors of the tries that failed. A worker's do while it cannot reach the head."""
        head = f"{self._program} up --listen 192.0.2.1"
        command = f"{head if host == 'head' else self._join} --cpus {CPUS} --gpus {GPUS}"
        errors, end = [], time.monotonic() + _PATIENCE_S
        while (done := self.labs[host].cli("-c", command, program="sh", code=None)).returncode:
            errors.append(done.stderr.strip())
            self.keep_logs(host)
            assert time.monotonic() < end, f"{host} does not start: {errors[-1]}"
            time.sleep(3)
        if host == "head":
            self._join = done.stderr.splitlines()[-1].replace(" fetchml ", f" {self._program} ")
        return errors

    def keep_logs(self, host):
        """Ray's folder goes at the next start, and the host's disk at the end."""
        home, kept = self.labs[host].home, self.folder / "logs" / f"{host}-{time.time():.0f}"
        kept.mkdir(parents=True, exist_ok=True)
        files = [*home.path.glob("driver.log*"), home.ray / "start.log"]
        if node := home.started_node():
            logs = Path(node["temp"], "session_latest/logs")
            files += [
                f for name in ("gcs_server", "raylet", "*agent") for f in logs.glob(f"{name}.*")
            ]
        for file in files:
            with suppress(OSError):
                shutil.copy(file, kept)

    def attempt_folder(self, run):
        return next(self.labs[run.host].home.node.glob(f"*/attempts/{run.job}.{run.attempt}"), None)

    def attempt_folders(self):
        return [each for lab in self.hosts.labs for each in lab.home.node.glob("*/attempts/*")]

    def keeper_of(self, run):
        """It alone has both the attempt's lock and its lifeline open."""
        if folder := self.attempt_folder(run):
            wanted = {str(folder / "keeper.lock"), str(folder / "control/lifeline")}
            for process in self.processes(run.host):
                with suppress(OSError):
                    links = Path(f"/proc/{process.pid}/fd").iterdir()
                    if wanted <= {str(link.readlink()) for link in links}:
                        return process
        return None

    def supervisor_of(self, run):
        attempts = (self.client().connection.glance(f"jobs/{run.job}") or {}).get("attempts", [])
        pids = [a["tasks"][run.rank]["supervisor_pid"] for a in attempts[run.attempt - 1 :][:1]]
        return next((each for each in self.processes(run.host) if each.pid in pids), None)

    def driver(self):
        with suppress(psutil.Error):
            return self.hosts.head.home.endpoint().driver.find()
        return None

    def status(self):
        return patiently(self.client().status)

    @contextmanager
    def _small_disk(self, host):
        home = write(self.folder / host / "home", {})
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK}", "none", home], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", home], check=True)

    def _unmount_stores(self):
        """podman leaves its store mounted, and a power cut the layers of the containers."""
        stores = tuple(f"{self.folder / name}/store/" for name in NAMES)
        mounted = [each.mountpoint for each in psutil.disk_partitions(all=True)]
        for path in reversed([each for each in mounted if each.startswith(stores)]):
            subprocess.run(["umount", "--lazy", path], check=True)

    def _start(self):
        head = self.hosts.head
        self.devices = {str(lab.home.path.stat().st_dev): name for name, lab in self.labs.items()}
        self.evidence = Evidence(write(self.folder / "evidence", {}), self.devices)
        for lab in self.hosts.labs:
            lab.program = self._program
            lab.variables |= _own_podman(lab.folder)
        head.variables |= self.storage.variables
        mount = {"source": str(self.evidence.folder), "writable": True}
        self.configure(
            node_timeout=NODE_TIMEOUT_S,
            sync_interval=4,
            queues={"default": {}, "search": {}},
            max_losses=1000,
            min_free_disk="16MB",
            warn_free_disk="16MB",
            mount_roots=[mount["source"]],
            members={"mounts": [mount], "sandbox": {"network": "host"}},
            storage=self.storage.address,
        )
        errors = self.power_on("head")
        with ThreadPoolExecutor() as threads:
            errors += [error for each in threads.map(self.power_on, NAMES[1:]) for error in each]
        assert not errors, errors
        address, laptop = head.home.endpoint().public, Home(self.folder / "laptop")
        self._clients["admin"] = Client(Connection(laptop, (address, head.home.token)))
        for name in MEMBERS:
            self._clients[name] = Client(
                Connection(laptop, (address, self.client().users.add(name)))
            )
        logging.getLogger("fetchml").setLevel(logging.ERROR)  # The clients tell of every outage.
        until(lambda: [each["state"] for each in self.status()["nodes"]] == ["ready"] * len(NAMES))


def _own_podman(folder):
    store = f'graphroot = "{folder}/store"\nrunroot = "{folder}/run"\ndriver = "overlay"'
    engine = f'tmp_dir = "{folder}/libpod"\nlock_type = "file"\nevents_logger = "none"'
    files = {"storage.conf": f"[storage]\n{store}\n", "containers.conf": f"[engine]\n{engine}\n"}
    write(folder, files)
    return {
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "CONTAINERS_CONF": str(folder / "containers.conf"),
    }
