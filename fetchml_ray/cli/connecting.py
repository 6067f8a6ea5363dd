"""Reaching the driver, for a command."""

from typing import TYPE_CHECKING

from fetchml_ray.cli.terminal import progress, say
from fetchml_ray.client.connection import Connection, remote_login
from fetchml_ray.model.home import Home

if TYPE_CHECKING:
    from fetchml_ray.client.client import Client


def driver() -> Connection:
    """The driver that is running. Only commands that queue jobs start one."""
    home = Home.current()
    connection = Connection(home, remote_login(home))
    connection.on_outage = say
    return connection


def connected() -> "Client":
    """The same, started if need be."""
    from fetchml_ray.client.client import connect

    client = connect(progress=progress)
    client.connection.on_outage = say
    return client
