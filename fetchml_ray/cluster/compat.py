"""Every use of Ray that Ray does not promise to keep. tests/test_ray_internals.py checks each.

Ray is imported inside the functions, since it reads its variables as it is imported.
"""

from types import SimpleNamespace
from typing import Any, NoReturn

HEAD_RESOURCE = "node:__internal_head__"
"""Only the head node has it."""
NODE_ID_LABEL = "ray.io/node-id"
RAY_START_MODULE = "ray.scripts.scripts"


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
    import ray

    try:
        ray.actor.exit_actor()
    except SystemExit as leaving:
        vars(leaving)["ray_terminate_msg"] = message
        raise
    raise AssertionError("Ray did not end the actor")


def ray_start_beside_head() -> None:
    """Runs `ray start` for a second node on this machine's loopback.

    The setting that keeps Ray on loopback also makes `ray start` refuse to join a head. Only that
    one check is told otherwise: Ray's processes keep the setting.
    """
    from ray._private import ray_constants
    from ray.scripts import scripts

    constants = SimpleNamespace(**{**vars(ray_constants), "ENABLE_RAY_CLUSTER": True})
    vars(scripts)["ray_constants"] = constants
    scripts.main()
