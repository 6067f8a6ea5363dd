"""Signing a browser in to the driver's pages."""

import os
import sys
import webbrowser
from urllib.parse import urlencode

from fetchml_ray.client.connection import Connection, user_name, with_scheme
from fetchml_ray.client.following import job_path, sweep_path
from fetchml_ray.model.errors import Unreachable
from fetchml_ray.model.states import is_sweep


def sign_in_address(connection: Connection, id: str | None = None) -> str:
    """The address of the queue, or of a job or sweep, with a ticket that signs one browser in."""
    page = {}
    if id is not None:
        whole = connection.get(sweep_path(id) if is_sweep(id) else job_path(id))["id"]
        page["page"] = f"{'sweeps' if is_sweep(id) else 'jobs'}/{whole}"
    ticket = connection.post(f"tickets?{urlencode({'user': user_name()})}")["ticket"]
    return f"{_driver_address(connection)}/ui/#{urlencode({'ticket': ticket, **page}, safe='/')}"


def open_in_browser(address: str) -> bool:
    """Returns whether a browser was started. Without a screen, Python would start a text browser."""
    has_desktop = sys.platform in ("darwin", "win32") and "SSH_CONNECTION" not in os.environ
    if has_desktop or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        return webbrowser.open(address)
    return False


def _driver_address(connection: Connection) -> str:
    if connection.remote:
        return with_scheme(connection.remote[0].rstrip("/"))
    if not (endpoint := connection.home.endpoint()):
        raise Unreachable("the driver has just stopped; start it with `fetchml up`")
    return endpoint.address
