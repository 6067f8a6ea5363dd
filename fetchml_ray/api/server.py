"""Serving the HTTP application on the driver's port."""

import socket

import anyio
import uvicorn

from fetchml_ray.api.app import make_app
from fetchml_ray.driver.services import Services
from fetchml_ray.model.errors import Refused
from fetchml_ray.system.ports import listen_again


def listen(services: Services, host: str) -> socket.socket:
    """Keeps the port from one driver to the next, so that a stored login goes on working."""
    if fixed := services.admin.settings().port:
        try:
            listener = socket.create_server((host, fixed))
        except OSError as error:
            raise Refused(f"cannot listen on {host}:{fixed}: {error}") from None
    else:
        listener = listen_again(host, services.admin.last_port())
    # Connections inherit this. Without it an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    services.admin.remember_address(*listener.getsockname()[:2])
    return listener


async def serve(services: Services, token: str, listener: socket.socket) -> None:
    """Goes on for as long as the driver lives."""
    config = uvicorn.Config(
        make_app(services, token),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,
    )
    await _Server(config).serve([listener])


class _Server(uvicorn.Server):
    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, to see whether it should stop."""
        await anyio.sleep_forever()
