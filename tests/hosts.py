"""A real head and workers, each with a network, a host name and a token file of its own."""

import json
import shutil
import signal
from contextlib import suppress

import psutil

from tests.lab import Lab, is_alive, processes_of, until

HEAD, WORKER = 0, 1


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Hosts:
    def __init__(self, network, folder):
        """It takes the first three machines of the network, and leaves any others to the test."""
        self.network = network
        names = ("head", "worker", "worker2")[: len(network.prefixes)]
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
        self.labs = [
            Lab(folder / name, prefix=[*prefix, *named, name])
            for name, prefix in zip(names, network.prefixes, strict=False)
        ]
        self.head, self.worker = self.labs[:2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in range(len(self.labs)):
            self.power_off(machine)
        for lab in self.labs:
            lab.cli("down", "--force", code=None)
        for lab in self.labs:
            if dead := self.containers(lab):
                lab.cli("rm", "--force", "--time=0", "--ignore", *dead, program="podman")

    def start(self, head_cpus=0, **settings):
        """Each worker joins with the command that the head prints, and nothing else."""
        self.head.home.settings.write_text(json.dumps({**self.head.settings, **settings}))
        said = self.head.cli("up", "--listen", "192.0.2.1", "--cpus", head_cpus).stderr
        self.join_command = said.splitlines()[-1]
        for worker in self.labs[1:]:
            worker.cli("-c", f"{self.join_command} --cpus 2", program="sh")
        until(lambda: [each["state"] for each in self.nodes()] == ["ready"] * len(self.labs))
        return self

    def power_off(self, machine, but=()):
        spared = {process.pid for process in but}
        while left := [
            p for p in self.network.processes(machine) if p.pid not in spared and is_alive(p)
        ]:
            send(left, signal.SIGKILL)

    def containers(self, lab):
        """This cluster's, in the host's podman. Those that ran at a power cut are still listed."""
        if not shutil.which("podman"):
            return []
        names = lab.cli("ps", "--all", "--format={{.Names}}", program="podman", code=None).stdout
        return [name for name in names.split() if name.startswith(f"fetchml-{self.head.home.id}-")]

    def everything_of(self, machine, job):
        """A container has a network of its own."""
        return [*self.network.processes(machine), *processes_of(job)]

    def submit(self, command, *options, runtime="process"):
        return self.head.cli(
            "submit", "--runtime", runtime, *options, "--", *command
        ).stdout.strip()

    def show(self, job):
        return json.loads(self.head.cli("show", job, "--json").stdout)

    def attempts(self, job):
        return [(each["hostname"], each["reason"]) for each in self.show(job)["attempts"]]

    def nodes(self):
        return json.loads(self.head.cli("status", "--json").stdout)["nodes"]

    def worker_node(self):
        (node,) = [each for each in self.nodes() if not each["head"]] or [{}]
        return node

    def worker_state(self):
        return self.worker_node().get("state")

    def folder_of(self, job):
        """That of its first attempt on the worker, once it runs."""
        return until(lambda: [*self.worker.home.node.glob(f"*/attempts/{job}.1/launch.json")])[
            0
        ].parent
