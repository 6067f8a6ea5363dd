"""The variables that attach a script to its trackers."""

from fetchml_ray.node.runtimes.order import Order

_FORWARDED_PORT = 27_183
"""On the container's own loopback, below the ports that the kernel hands out."""


def is_tunnelled(order: Order) -> bool:
    return (
        bool(order.supplies.relay)
        and order.runtime != "process"
        and order.spec.sandbox.network != "host"
    )


def tracker_variables(order: Order, folder: str) -> dict[str, str]:
    """`folder` is where the job sees the trackers' files."""
    tracking = order.spec.tracking
    variables: dict[str, str | None] = {}
    if relay := order.supplies.relay:
        host, port = (
            ("127.0.0.1", _FORWARDED_PORT) if is_tunnelled(order) else (relay.host, relay.port)
        )
        variables |= {
            "MLFLOW_TRACKING_URI": f"http://{host}:{port}/{relay.key}",
            "MLFLOW_RUN_ID": relay.run_id,
            "MLFLOW_EXPERIMENT_ID": relay.experiment_id,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
            "FETCH_ML_FORWARDED_PORT": str(port) if is_tunnelled(order) else None,
        }
    if tracking.tensorboard:
        variables["TENSORBOARD_LOG_DIR"] = f"{folder}/tensorboard"
    if wandb := tracking.wandb:
        variables |= {
            "WANDB_MODE": "offline" if wandb.mode == "offline" else "online",
            "WANDB_PROJECT": wandb.project or order.name,
            "WANDB_ENTITY": wandb.entity,
            "WANDB_RUN_ID": order.job,
            "WANDB_NAME": order.name,
            "WANDB_RESUME": None if wandb.mode == "offline" else "allow",
            "WANDB_DIR": folder,
            "WANDB_ERROR_REPORTING": "false",
        }
    return {name: value for name, value in variables.items() if value}
