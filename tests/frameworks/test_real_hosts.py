"""`make frameworks-on-ray`: a cut of each framework in each way, through real Ray and podman."""

import asyncio
import json
import os
import random
import select
import shutil
import signal
import socket
import struct
import tempfile
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import pytest

from fetchml_ray.model.manifest import Manifest, now
from tests import needs
from tests.frameworks.cuts import WAYS, Surroundings, conduct, cuts_of
from tests.frameworks.framework import Framework
from tests.frameworks.judge import judge, retries_for
from tests.frameworks.programs import HERE, PACKAGES, PROGRAMS, VARIABLES
from tests.frameworks.real_run import HeldProcess, RealRun
from tests.frameworks.starter import MAX_MESSAGE
from tests.hosts import Hosts
from tests.lab import BIN, until
from tests.network import Network

pytestmark = [pytest.mark.training, pytest.mark.timeout(600)]

NAMES = ("torch", "trainer-limit", "lightning-last", "accelerate", "dcp", "orbax", "keras")
MACHINES = ("head", "worker", "worker2")
IN_JOB = "/job/scratch/code"
PAUSE = timedelta(seconds=4)
"""For how long syncs may leave out the files of a script that has paused."""


@pytest.fixture(scope="module")
def listener():
    """Each rank of each attempt connects to it, through a mount."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as made,
    ):
        made.bind(f"{folder}/socket")
        made.listen()
        made.settimeout(120)
        yield made


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, listener):
    needs.need_root()
    needs.need_podman()
    needs.need(PACKAGES, "the frameworks", "make frameworks-on-ray")
    folder = tmp_path_factory.mktemp("hosts")
    ignored = shutil.ignore_patterns("recordings", "__pycache__", "requirements.txt")
    shutil.copytree(HERE, folder / "code/tests/frameworks", ignore=ignored)
    (folder / "code/tests/__init__.py").touch()
    roots = [PACKAGES, str(Path(listener.getsockname()).parent)]
    with Network(3) as network, Hosts(network, folder) as made:
        yield made.start(head_cpus=2, mount_roots=roots, sync_interval=1)


@pytest.fixture(scope="module", params=NAMES)
def framework(request, hosts):
    with closing(Framework(PROGRAMS[request.param])) as made:
        yield made


class Job:
    def __init__(self, hosts, listener, program, cut):
        """It starts on the workers, so that its node can be lost."""
        self.hosts, self.cli = hosts, hosts.head.cli
        (self.head,) = [node["name"] for node in hosts.nodes() if node["head"]]
        self.cli("drain", self.head)
        mounts = {"packages": PACKAGES, "test": str(Path(listener.getsockname()).parent)}
        torchrun = ["-m", "torch.distributed.run"] if program.nodes > 1 else []
        starter = [
            "python3",
            "-S",
            *torchrun,
            "-m",
            "tests.frameworks.starter",
            "run",
            "test/socket",
        ]
        keys = {
            **program.keys,
            "command": [*starter, f"tests/frameworks/scripts/{program.script}", *program.arguments],
            "runtime": "podman",
            "resources": {"cpus": 2},
            "retries": retries_for(cut),
            "preemptible": True,
            "mounts": [{"source": source, "at": at} for at, source in mounts.items()],
            "env": {**VARIABLES, "PYTHONPATH": f"{IN_JOB}/packages", "PATH": f"{BIN}:/usr/bin"},
        }
        code = hosts.head.folder.parent / "code"
        (code / "fetchml.yaml").write_text(json.dumps(keys))
        self.id = self.cli("submit", code).stdout.strip()
        self.lost = None

    def manifest(self):
        return Manifest.model_validate(self.hosts.show(self.id))

    def clear(self):
        self.cli("cancel", self.id, code=None)
        if self.lost is not None:
            self.hosts.labs[self.lost].cli(
                "-c", f"{self.hosts.join_command} --cpus 2", program="sh"
            )
            until(lambda: all(node["state"] == "ready" for node in self.hosts.nodes()))


class OnRealHosts(Surroundings):
    def __init__(self, run, job):
        super().__init__(run)
        self._job = job

    async def sync(self):
        paused = now()

        def has_synced():
            sync = self._job.manifest().sync
            return sync and sync.at and sync.at > (paused + PAUSE if sync.held else paused)

        until(has_synced)

    async def preempt(self):
        urgent = ["--nodes=2", "--cpus=2", "--priority=10"]
        self._job.hosts.submit(["true"], *urgent)
        for process in list(self.run.processes.values()):
            if process.catches(signal.SIGTERM):
                until(lambda process=process: process.has_pending(signal.SIGTERM))
            else:
                self.run.reap(process)

    async def lose(self, rank):
        job = self._job
        task = job.manifest().attempts[-1].tasks[rank]
        job.lost = MACHINES.index(task.hostname)
        job.hosts.power_off(job.lost)
        job.cli("drain", job.head, "--undo")
        job.cli("node", "lost", task.node)
        for process in list(self.run.processes.values()):
            self.run.reap(process)


def next_run(listener, job, program, stack):
    """Returns the job's next attempt, or None once the job has ended."""
    while not select.select([listener], [], [], 1)[0]:
        if job.manifest().state.final:
            return None
    processes, folders = [], {}
    for _ in range(program.nodes):
        with listener.accept()[0] as connection:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            rank, (held,), _, _ = socket.recv_fds(connection, MAX_MESSAGE, 1)
        rank, pid = int(rank), struct.unpack("3i", credentials)[0]
        processes.append(HeldProcess(rank, pid, held, wait=lambda: None))
        folder = os.open(f"/proc/{pid}/cwd", os.O_RDONLY)
        stack.callback(os.close, folder)
        folders[rank] = Path(f"/proc/self/fd/{folder}")
    processes.sort(key=lambda each: each.rank)
    run = RealRun(program, processes, [folders[each.rank] for each in processes])
    return stack.enter_context(closing(run))


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_is_cut_in_its_second_save_loses_no_progress(hosts, listener, framework, way):
    program, attempts = framework.program, []
    cuts = cuts_of(program, framework.operations, every_sync=True)
    cuts = [each for each in cuts if (each.save, each.way) == (2, way) and each.syncs != "never"]
    cut = random.Random(f"{program.name} {way}").choice(cuts)
    job = Job(hosts, listener, program, cut)
    try:
        while True:
            with ExitStack() as stack:
                if not (run := next_run(listener, job, program, stack)):
                    break
                if not attempts:
                    before = until(lambda: (it := job.manifest()).state == "running" and it)
                conducting = conduct(program, run, OnRealHosts(run, job), None if attempts else cut)
                attempts.append(asyncio.run(conducting))
        after, log = job.manifest(), job.cli("logs", job.id).stdout
    finally:
        job.clear()
    assert attempts, after.message
    assert len({task.hostname for task in after.attempts[0].tasks}) == program.nodes
    fault = judge(framework, cut, before, after, attempts)
    assert not fault, f"{cut} at {attempts[0].cut_at}\n{after.notices}\n{log}"
