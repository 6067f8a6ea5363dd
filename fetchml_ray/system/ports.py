"""Reusing a port across restarts, so that bookmarks and running jobs can still connect."""

import socket


def listen_again(host: str, last_port: int | None) -> socket.socket:
    """Listens on `last_port` if it is free, and otherwise on any free port."""
    try:
        return socket.create_server((host, last_port or 0))
    except OSError:
        return socket.create_server((host, 0))
