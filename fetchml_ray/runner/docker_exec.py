"""`podman exec`, done with the docker SDK."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from docker.errors import DockerException
from docker.utils.socket import frames_iter

_UNLIKELY_KEYS = "ctrl-^,ctrl-_,ctrl-^,ctrl-_"
"""Docker always has keys that detach, and by default holds back every Ctrl-P."""


def run_inside(client: Any, arguments: list[str]) -> int:
    at = next(at for at, argument in enumerate(arguments) if not argument.startswith("--"))
    flags, (container, *command) = arguments[:at], arguments[at:]
    has_terminal = "--tty" in flags
    made = client.api.exec_create(
        container,
        command,
        stdin=True,
        tty=has_terminal,
        environment=[each.removeprefix("--env=") for each in flags if each.startswith("--env=")],
        detach_keys=_UNLIKELY_KEYS,
    )

    def resize(*_: object) -> None:
        with suppress(DockerException, OSError):
            columns, rows = os.get_terminal_size(0)
            client.api.exec_resize(made, rows, columns)

    signal.signal(signal.SIGWINCH, resize)
    stream = client.api.exec_start(made, tty=has_terminal, socket=True)
    threading.Thread(target=_send_input, args=(os.dup(stream.fileno()),), daemon=True).start()
    with suppress(ConnectionResetError):
        for number, data in frames_iter(stream, has_terminal):
            target = sys.stderr if number == 2 else sys.stdout
            target.buffer.write(data)
            target.buffer.flush()
    while (state := client.api.exec_inspect(made))["Running"]:
        time.sleep(0.01)
    return int(state["ExitCode"])


def _send_input(descriptor: int) -> None:
    with suppress(OSError), socket.socket(fileno=descriptor) as link:
        for data in iter(lambda: os.read(0, 2**16), b""):
            link.sendall(data)
        link.shutdown(socket.SHUT_WR)
