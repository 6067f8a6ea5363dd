"""Tunnels through a job's private network: out to its tracker, and in to its Jupyter server."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.launch import Launch
from fetchml_ray.runner.forward import forward, unix_connection
from fetchml_ray.system.files import write_whole
from fetchml_ray.system.scan import folder_beneath

_RELAY_WAIT_S = 110
"""Less than the time-out of MLflow's client, so that no request arrives after it was given up."""


def open_tunnels(launch: Launch, opened: ExitStack) -> None:
    """Starts the tunnels that the launch needs. They close with `opened`."""
    folder = AttemptFolder(Path(launch.folder))

    def run(listener: socket.socket, connect: Callable[[], socket.socket]) -> None:
        opened.callback(_close, listener)
        threading.Thread(target=forward, args=(listener, connect), daemon=True).start()

    if relay := launch.relay:
        listener = socket.socket(socket.AF_UNIX)
        # A socket's path has room for about 100 characters, so it goes by the open folder.
        with folder_beneath(folder.control, "") as dir_fd:
            listener.bind(f"/proc/self/fd/{dir_fd}/relay")
        (folder.control / "relay").chmod(0o666)
        listener.listen(128)
        run(listener, lambda: _connect_to_relay((relay[0], relay[1])))
    if launch.serve_on:
        listener = socket.create_server((launch.serve_on, 0))
        write_whole(folder.address, f"{launch.serve_on}:{listener.getsockname()[1]}", durable=False)
        run(listener, lambda: _connect_to_jupyter(folder))


def _connect_to_relay(address: tuple[str, int]) -> socket.socket:
    """Waits for a head that is away, so that the job's own retries last through an outage."""
    end = time.monotonic() + _RELAY_WAIT_S
    while True:
        try:
            connection = socket.create_connection(address, timeout=5)
        except OSError:
            if time.monotonic() > end:
                raise
            time.sleep(0.5)
        else:
            connection.settimeout(None)
            return connection


def _connect_to_jupyter(folder: AttemptFolder) -> socket.socket:
    """Connects to the job's Jupyter socket.

    Links are not followed, since the job could point one at another socket on the node.
    """
    with folder_beneath(folder.job, "scratch") as dir_fd:
        socket_fd = os.open("jupyter.sock", os.O_PATH | os.O_NOFOLLOW, dir_fd=dir_fd)
    try:
        return unix_connection(f"/proc/self/fd/{socket_fd}")
    finally:
        os.close(socket_fd)


def _close(listener: socket.socket) -> None:
    with suppress(OSError), listener:
        listener.shutdown(socket.SHUT_RDWR)
