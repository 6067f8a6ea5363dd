"""Keeping a port from one start to the next, so that bookmarks and running jobs still find it."""

import socket


def listen_again(host: str, last_port: int | None) -> socket.socket:
    """On that port if it is still free, else on any."""
    try:
        return socket.create_server((host, last_port or 0))
    except OSError:
        return socket.create_server((host, 0))
