"""Every use of Ray that Ray does not promise to keep. tests/test_ray_internals.py checks each.

Ray is imported inside the functions, since it reads its variables as it is imported.
"""

import inspect
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

HEAD_RESOURCE = "node:__internal_head__"
"""Only the head node has it."""
NODE_ID_LABEL = "ray.io/node-id"


def actor_id(actor: Any) -> str:
    return str(actor._actor_id.hex())


def dashboard_address() -> str | None:
    """As HOST:PORT, or None if the cluster has no dashboard."""
    from ray.experimental.internal_kv import _internal_kv_get

    address = _internal_kv_get("dashboard", namespace="dashboard")
    return address.decode() if address else None


def autoscaler_may_add_nodes() -> bool:
    from ray._private.state import state

    config = state.get_cluster_config()
    return bool(config) and any(group.max_count for group in config.node_group_configs)


def exit_actor_saying(message: str) -> NoReturn:
    """Like `ray.actor.exit_actor`, but the actor's page gives this as the reason."""
    leaving = SystemExit(0)
    vars(leaving).update(is_ray_terminate=True, ray_terminate_msg=message)
    raise leaving


def own_stderr_file() -> Path | None:
    """The file that this actor's page in the dashboard opens on."""
    from ray._private.worker import global_worker

    path = global_worker.get_err_file_path()
    return Path(path) if path else None


def run_ray_command() -> None:
    """Runs the `ray` command in this process, with this process's arguments."""
    from ray.scripts import scripts

    scripts.main()


def allow_joining_on_loopback() -> None:
    """Lets `ray start` in this process add a second node on this machine's loopback.

    The setting that keeps Ray on loopback also makes `ray start` refuse to join a head. Only that
    one check is told otherwise: Ray's processes keep the setting.
    """
    from ray._private import ray_constants
    from ray.scripts import scripts

    constants = SimpleNamespace(**{**vars(ray_constants), "ENABLE_RAY_CLUSTER": True})
    vars(scripts)["ray_constants"] = constants


def wait_longer_for_raylet(timeout_s: float) -> None:
    """Makes `ray start` in this process wait this long for its raylet, but not for a dead one.

    Ray gives the raylet 30 s to register, and has no setting for that. It also waits out the 30 s
    when the raylet has crashed. So the look-up that it polls is replaced by one that waits.
    """
    import psutil
    from ray._private import services

    get_node: Any = services.get_node

    def raylet_is_running() -> bool:
        children = psutil.Process().children()
        return any(p.status() != psutil.STATUS_ZOMBIE and p.name() == "raylet" for p in children)

    def wait_for_node(gcs_address: str, node_id: str) -> Any:
        deadline = time.monotonic() + timeout_s
        while True:
            try:
                return get_node(gcs_address, node_id)
            except RuntimeError:
                # Ray would catch a RuntimeError and call again.
                if not raylet_is_running():
                    raise ChildProcessError("the raylet exited while it was starting") from None
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the raylet did not start in {timeout_s} s") from None
            time.sleep(0.1)

    services.get_node = wait_for_node


def announce_agent_port_early() -> None:
    """Keeps the raylet that `ray start` starts in this process from waiting for its dashboard agent.

    The raylet aborts unless the agent has written its port to a file within a fixed time, which a
    busy machine exceeds. We choose that port ourselves, so the file is written beforehand.
    """
    from ray import _raylet
    from ray._private import services

    start_raylet: Any = services.start_raylet
    native: Any = _raylet

    def start(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(start_raylet).bind(*arguments, **keywords).arguments
        name, port = native.DASHBOARD_AGENT_LISTEN_PORT_NAME, given["dashboard_agent_listen_port"]
        native.persist_port(given["session_dir"], given["node_id"], name, port)
        return start_raylet(*arguments, **keywords)

    services.start_raylet = start
