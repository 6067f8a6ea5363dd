"""The driver actor. Ray restarts it when it dies, and it picks up from the ledger."""

import asyncio
import fcntl
import gc
import logging
import os
import sqlite3
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fetchml_ray.cluster.loopback import restore_home
from fetchml_ray.model.errors import FetchError, Refused
from fetchml_ray.model.home import Endpoint, Home, ProcessId
from fetchml_ray.system.units import MB

_HEAD = "node:__internal_head__"
_THREADS = 256
_LOCK_PATIENCE = 15
_REST = 10


def namespace(home: Home) -> str:
    return f"fetchml-{home.id}"


def create_driver(home: Home, host: str) -> Any:
    node_id = ray.get_runtime_context().get_node_id()
    if not any(node["NodeID"] == node_id and _HEAD in node["Resources"] for node in ray.nodes()):
        raise Refused("this machine is not the Ray cluster's head; start the driver there")
    options = {
        "name": "driver",
        "get_if_exists": True,
        "lifetime": "detached",
        "max_restarts": -1,
        "num_cpus": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
    }
    variables = {
        name: value for name, value in os.environ.items() if name.startswith("FETCH_ML_GPU")
    }
    return ray.remote(Driver).options(**options).remote(str(home.path), host, variables)


class Driver:
    def __init__(self, home: str, host: str, variables: dict[str, str]) -> None:
        restore_home()
        os.environ.update(variables)
        self._home, self._host = Home(Path(home)), host
        self._problem: Future[str | None] = Future()
        threading.Thread(target=self._main, daemon=True).start()

    def __repr__(self) -> str:
        return f"fetchml driver of {self._home.path}"

    def problem(self) -> str | None:
        """Waits until the driver serves, or says why it cannot."""
        return self._problem.result()

    def rest(self) -> None:
        """Between calls, Ray wakes the main thread 100 times a second: most of an idle driver's cost."""
        time.sleep(_REST)

    def _main(self) -> None:
        log = logging.getLogger("fetchml")
        try:
            with (self._home.path / "driver.lock").open("a") as lock:
                _take(lock.fileno(), self._home)
                handler = RotatingFileHandler(self._home.path / "driver.log", "a", 8 * MB, 1)
                handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
                log.addHandler(handler)
                asyncio.run(_serve(self._home, self._host, self._problem))
        except Exception as error:
            log.exception("the driver stopped")
            if not self._problem.done():
                known = isinstance(error, FetchError | OSError | sqlite3.Error)
                self._problem.set_result(
                    f"the driver cannot start: {error if known else repr(error)}"
                )
        # Whoever waits reads the problem meanwhile. If nobody does, Ray starts a new driver.
        time.sleep(5)
        os._exit(1)


async def _serve(home: Home, host: str, problem: "Future[str | None]") -> None:
    """As a method, it would make Ray run the actor's calls off the main thread."""
    from fetchml_ray.api.server import serve
    from fetchml_ray.cluster.machines import RayCluster
    from fetchml_ray.control.driver import Driver as Control

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    # A large submit makes millions of objects, and by default each 700 set off a collection.
    gc.freeze()
    gc.set_threshold(200_000)
    cluster = RayCluster(namespace(home))
    driver = Control(home, cluster)
    await driver.start()
    _, port = await serve(driver, host)
    processes = ProcessId.of(os.getpid()), ProcessId.of(os.getppid())
    home.publish(Endpoint(f"http://{host}:{port}", cluster.address, *processes))
    problem.set_result(None)
    await asyncio.gather(driver.run(), _keep_resting())


async def _keep_resting() -> None:
    """Whoever started the driver asks for `problem` first. A later call waits for one rest."""
    await asyncio.sleep(_REST)
    rest = ray.get_runtime_context().current_actor.rest.options(enable_task_events=False)
    while True:
        try:
            await rest.remote()
        except RayError:
            await asyncio.sleep(_REST)


def _take(lock: int, home: Home) -> None:
    """A driver that has just been killed may take a moment to let go."""
    end = time.monotonic() + _LOCK_PATIENCE
    while time.monotonic() < end:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.1)
    raise Refused(f"another driver is using {home.path}; stop it with `fetchml down`")
