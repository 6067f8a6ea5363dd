"""Reusing a port across restarts, and finding this machine's own address."""

import socket


def listen_again(host: str, last_port: int | None) -> socket.socket:
    """Listens on `last_port` if it is free, and otherwise on any free port."""
    try:
        return socket.create_server((host, last_port or 0))
    except OSError:
        return socket.create_server((host, 0))


def address_towards(target: str, timeout: float = 5) -> str:
    """This machine's address on the way to HOST:PORT. Raises OSError if nothing answers there."""
    host, _, port = target.rpartition(":")
    with socket.create_connection((host, int(port)), timeout) as connection:
        return str(connection.getsockname()[0])
