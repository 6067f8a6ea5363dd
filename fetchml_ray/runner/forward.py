"""Passing connections on from one socket to another.

As a script it runs beside a job, on any Python that the job has, and offers one port of the
container's own loopback. So it imports nothing of ours.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress


def forward(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
    """Returns once the listener is shut down."""
    with suppress(OSError):
        while True:
            threading.Thread(
                target=_join, args=(listener.accept()[0], connect), daemon=True
            ).start()


def _join(near: socket.socket, connect: Callable[[], socket.socket]) -> None:
    with suppress(OSError), near, connect() as far:
        for end in (near, far):
            if end.family != socket.AF_UNIX:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=_pump, args=(far, near), daemon=True)
        back.start()
        _pump(near, far)
        back.join()


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        for data in iter(lambda: source.recv(2**16), b""):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def unix_connection(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def main(port: int, path: str) -> None:
    listener = socket.socket()
    listener.bind(("127.0.0.1", port))
    listener.listen(128)
    # A job that is told to stop may still want to log its last metrics.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    if not os.fork():
        forward(listener, lambda: unix_connection(path))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
