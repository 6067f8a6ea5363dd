"""Network namespaces, joined by a switch and to nothing else. The first is 192.0.2.1."""

import ctypes
import json
import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def _run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE).stdout


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


class Network:
    def __init__(self, machines=2):
        self._names = [f"fetchml-{os.getpid()}-{number}" for number in range(machines)]
        self._switch = f"fetchml-{os.getpid()}-switch"
        self.prefixes = [["nsenter", f"--net=/run/netns/{name}"] for name in self._names]

    def __enter__(self):
        switch = self._switch
        try:
            _run(f"ip netns add {switch}")
            _run(f"ip -n {switch} link add hub up type bridge")
            for number, name in enumerate(self._names, 1):
                _run(f"ip netns add {name}")
                _run(f"ip -n {name} link add eth0 type veth peer name port{number} netns {switch}")
                _run(f"ip -n {switch} link set port{number} master hub up")
                _run(f"ip -n {name} addr add 192.0.2.{number}/24 dev eth0")
                _run(f"ip -n {name} link set lo up")
                _run(f"ip -n {name} link set eth0 up")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in (*self._names, self._switch):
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

    @contextmanager
    def obstructed(self, machine, way, rate=None):
        """Cuts one machine's link, or slows it to `rate`: "from it", "to it" or "both" ways.

        Yields a function that counts the packets that were dropped or held up.
        """
        ends = {
            "from it": (self._names[machine], "eth0"),
            "to it": (self._switch, f"port{machine + 1}"),
        }
        chosen = [end for name, end in ends.items() if way in (name, "both")]
        queue = f"tbf rate {rate} burst 4kb latency 1s" if rate else "pfifo limit 0"

        def count():
            shown = (_run(f"tc -s -j -n {name} qdisc show dev {end}") for name, end in chosen)
            return sum(q["drops"] + q["overlimits"] for each in shown for q in json.loads(each))

        for name, end in chosen:
            _run(f"tc -n {name} qdisc replace dev {end} root {queue}")
        try:
            yield count
        finally:
            for name, end in chosen:
                _run(f"tc -n {name} qdisc delete dev {end} root")

    @contextmanager
    def entered(self, machine):
        """Moves this thread to the machine, with the threads and processes that it then starts."""
        with (
            Path("/proc/thread-self/ns/net").open() as outside,
            Path("/run/netns", self._names[machine]).open() as inside,
        ):
            _enter(inside)
            try:
                yield
            finally:
                _enter(outside)

    def processes(self, machine):
        """Those in its namespace. The test made that, and so has started them all."""
        own, found = Path("/run/netns", self._names[machine]).stat().st_ino, []
        for process in psutil.process_iter():
            with suppress(OSError):
                found += [process] * (Path(f"/proc/{process.pid}/ns/net").stat().st_ino == own)
        return found
