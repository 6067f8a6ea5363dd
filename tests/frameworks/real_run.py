"""One attempt of a real training script, which goes on only one file operation at a time."""

import errno
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.frameworks import seccomp
from tests.frameworks.operations import held_calls, in_out, is_open_for_writing, operation_of
from tests.frameworks.programs import HERE, PACKAGES, VARIABLES
from tests.frameworks.starter import MAX_MESSAGE

_SILENCE_S = 120


class Hung(Exception):
    """The script neither ends nor does anything."""


class HeldProcess:
    """The process of one rank. `wait` returns its exit code once it has ended."""

    def __init__(self, rank, pid, listener, wait):
        self.rank, self.pid, self.listener, self.wait = rank, pid, listener, wait
        self.handle = os.pidfd_open(pid)
        self.call = self.operation = None
        self.step = 0

    def has_ended(self, wait_s=0):
        return bool(select.select([self.handle], [], [], wait_s)[0])

    def catches(self, number):
        return self._lists("SigCgt", number)

    def has_pending(self, number):
        return self._lists("ShdPnd", number)

    def _lists(self, field, number):
        with suppress(FileNotFoundError, ProcessLookupError):
            status = Path(f"/proc/{self.pid}/status").read_text()
            return bool(int(status.partition(f"{field}:")[2].split()[0], 16) >> (number - 1) & 1)
        return False


class RealRun:
    def __init__(self, program, processes, folders):
        self.folders, self.exit_codes = folders, {}
        self.processes = {each.rank: each for each in processes}
        """Those that have not ended."""
        self._program, self._names = program, held_calls()

    def next(self):
        """Returns an operation that a rank is about to do, or None once all ranks have ended.

        A line `step N` comes only when all ranks have got that far.
        """
        while self.processes:
            slowest = min(each.step for each in self.processes.values())
            for process in self.processes.values():
                held = process.operation
                if held and (held.kind != "step" or process.step == slowest):
                    return held
            self._listen()
        return None

    def allow(self, operation):
        """Returns once the operation is done."""
        if process := self.processes.get(operation.rank):
            self._answer(process, 0)

    def fail(self, operation):
        self._answer(self.processes[operation.rank], errno.EIO)

    def signal(self, rank, number):
        if process := self.processes.get(rank):
            is_fatal = not process.catches(number)
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(process.handle, number)
            if is_fatal:
                self.reap(process)

    def open_for_writing(self, rank):
        """Returns the paths under `OUT`."""
        paths = set()
        if process := self.processes.get(rank):
            folder = Path(f"/proc/{process.pid}")
            for descriptor in (folder / "fd").iterdir():
                with suppress(FileNotFoundError):
                    if descriptor.is_file() and is_open_for_writing(descriptor):
                        paths.add(in_out(folder, descriptor.readlink()))
        return sorted(path for path in paths if path and (self.folders[rank] / path).exists())

    def close(self):
        for rank in list(self.processes):
            self.signal(rank, signal.SIGKILL)

    def reap(self, process):
        """Waits for a process that is ending."""
        if not process.has_ended(_SILENCE_S):
            raise Hung
        self.exit_codes[process.rank] = process.wait()
        del self.processes[process.rank]
        os.close(process.handle)
        os.close(process.listener)

    def _listen(self):
        poll = select.poll()
        for process in self.processes.values():
            poll.register(process.handle, select.POLLIN)
            if not process.operation:
                poll.register(process.listener, select.POLLIN)
        if not (events := dict(poll.poll(_SILENCE_S * 1000))):
            raise Hung
        for process in list(self.processes.values()):
            if process.handle in events:
                self.reap(process)
            elif events.get(process.listener, 0) & select.POLLIN:
                self._receive(process)

    def _receive(self, process):
        if not (call := seccomp.receive(process.listener)):
            return
        try:
            operation = operation_of(process.rank, self._names[call.number], call)
        except OSError:  # Its thread has died, or the call names a descriptor that is not open.
            operation = None
        if not operation:
            seccomp.answer(process.listener, call)
        elif self._program.tmp_is_apart and operation.kind == "rename" and not operation.source:
            seccomp.answer(process.listener, call, errno.EXDEV)
        else:
            process.call, process.operation = call, operation
            if operation.kind == "step":
                process.step = int(operation.subject)

    def _answer(self, process, error):
        """The kernel does not say when the call returns, but after that its thread soon sleeps."""
        call, process.call, process.operation = process.call, None, None
        seccomp.answer(process.listener, call, error)
        status = Path(f"/proc/{call.thread}/stat")
        with suppress(FileNotFoundError, ProcessLookupError):
            while status.read_text().rpartition(")")[2].split()[0] in "RD":
                time.sleep(0.0003)


class Forker:
    """Starts runs of a script from a process that has its imports, and no network but loopback."""

    def __init__(self, script):
        self._connection, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        alone = [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && "$@"',
            "sh",
        ]
        serve = ["-m", "tests.frameworks.starter", "serve", str(other.fileno())]
        with other:
            self._server = subprocess.Popen(
                [*alone, sys.executable, "-S", *serve, HERE / "scripts" / script],
                env={
                    **VARIABLES,
                    "PATH": os.environ["PATH"],
                    "PYTHONPATH": f"{PACKAGES}:{HERE.parent.parent}",
                    "PYTHONDONTWRITEBYTECODE": "1",
                    "MASTER_ADDR": "127.0.0.1",
                    "MASTER_PORT": "29500",
                    "GLOO_SOCKET_IFNAME": "lo",
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[other.fileno()],
            )

    def start(self, program, arguments, places):
        """`places` has each rank's working folder, temporary folder and log."""
        processes = []
        for rank, (folder, tmp, log) in enumerate(places):
            variables = {"TMPDIR": str(tmp)}
            if len(places) > 1:
                variables |= {"RANK": str(rank), "WORLD_SIZE": str(len(places))}
            pid, (listener,) = self._ask(
                arguments=arguments[rank], folder=str(folder), log=str(log), variables=variables
            )
            processes.append(
                HeldProcess(rank, pid, listener, lambda pid=pid: self._ask(wait_for=pid)[0])
            )
        return RealRun(program, processes, [folder for folder, _, _ in places])

    def close(self):
        self._connection.close()
        self._server.wait()

    def _ask(self, **request):
        self._connection.send(json.dumps(request).encode())
        data, descriptors, _, _ = socket.recv_fds(self._connection, MAX_MESSAGE, 1)
        return json.loads(data), descriptors
