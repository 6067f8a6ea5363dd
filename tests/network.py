"""Two network namespaces, joined by a cable and to nothing else. The first is 192.0.2.1."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil


def _run(command):
    subprocess.run(command.split(), check=True)


class Network:
    def __init__(self):
        self._names = [f"fetchml-{os.getpid()}-{end}" for end in "ab"]
        self.prefixes = [["nsenter", f"--net=/run/netns/{name}"] for name in self._names]

    def __enter__(self):
        first, second = self._names
        try:
            for name in self._names:
                _run(f"ip netns add {name}")
            _run(f"ip -n {first} link add eth0 type veth peer name eth0 netns {second}")
            for number, name in enumerate(self._names, 1):
                _run(f"ip -n {name} addr add 192.0.2.{number}/24 dev eth0")
                _run(f"ip -n {name} link set lo up")
                _run(f"ip -n {name} link set eth0 up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in self._names:
            subprocess.run(["ip", "netns", "delete", name])

    def slow_down(self, rate):
        """What the second machine sends."""
        _run(
            f"tc -n {self._names[1]} qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms"
        )

    def cut(self, senders=(0, 1)):
        """What these machines send is dropped, and neither is told."""
        for sender in senders:
            _run(f"tc -n {self._names[sender]} qdisc replace dev eth0 root pfifo limit 0")

    def mend(self):
        for name in self._names:
            _run(f"tc -n {name} qdisc replace dev eth0 root pfifo limit 1000")

    def processes(self, machine):
        """Those in its namespace. The test made that, and so has started them all."""
        own, found = Path("/run/netns", self._names[machine]).stat().st_ino, []
        for process in psutil.process_iter():
            with suppress(OSError):
                found += [process] * (Path(f"/proc/{process.pid}/ns/net").stat().st_ino == own)
        return found
