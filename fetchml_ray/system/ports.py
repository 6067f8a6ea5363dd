"""Reusing a port across restarts, and finding this machine's own address."""

import ipaddress
import socket


def listen_again(host: str, last_port: int | None) -> socket.socket:
    """Listens on `last_port` if it is free, and otherwise on any free port."""
    try:
        return socket.create_server((host, last_port or 0))
    except OSError:
        return socket.create_server((host, 0))


def is_loopback(host: str) -> bool:
    """False also for a name that cannot be looked up."""
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except (OSError, ValueError):
        return False


def address_towards(target: str, timeout: float = 5) -> str:
    """This machine's address on the way to HOST:PORT. Raises OSError if nothing answers there."""
    host, _, port = target.rpartition(":")
    with socket.create_connection((host, int(port)), timeout) as connection:
        return str(connection.getsockname()[0])
