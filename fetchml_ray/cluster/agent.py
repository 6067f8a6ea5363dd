"""The agent actor: one on each node, which holds no resources and ends with the driver."""

import os
import socket
from typing import Any

from fetchml_ray.cluster.compat import raylet_pid
from fetchml_ray.cluster.embedded import fork_server
from fetchml_ray.cluster.loopback import restore_home


class Agent:
    def __init__(self, variables: dict[str, str]) -> None:
        fork_server.start()
        restore_home()
        os.environ.update(variables)
        # Not at the top, since the driver imports this module for the class alone.
        from fetchml_ray.agent.service import Agent as Service

        self._service = Service(raylet_pid=raylet_pid())

    def __repr__(self) -> str:
        return f"fetchml agent on {socket.gethostname()}"

    def handle(self, request: Any) -> Any:
        return self._service.handle(request)
