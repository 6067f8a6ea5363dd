"""The environment variables that connect a script to its trackers."""

from fetchml_ray.protocol.launch_request import LaunchRequest

_FORWARDED_PORT = 27_183
"""On the container's own loopback, below the ports that the kernel hands out."""


def is_tunnelled(request: LaunchRequest) -> bool:
    """Whether the job has its own network, and so needs a tunnel to reach the MLflow relay."""
    return (
        bool(request.provisioned.relay)
        and request.runtime != "process"
        and request.spec.network != "host"
    )


def tracker_variables(request: LaunchRequest, folder: str) -> dict[str, str]:
    """Returns the trackers' variables. `folder` is their files' folder, as the job sees it.

    Only rank 0 gets the tracker's run.
    """
    tracking = request.spec.tracking
    variables: dict[str, str | None] = {}
    if request.rank and request.provisioned.relay:
        variables["MLFLOW_DISABLE_TELEMETRY"] = "true"
    elif relay := request.provisioned.relay:
        host, port = (
            ("127.0.0.1", _FORWARDED_PORT) if is_tunnelled(request) else (relay.host, relay.port)
        )
        variables |= {
            "MLFLOW_TRACKING_URI": f"http://{host}:{port}/{relay.key}",
            "MLFLOW_RUN_ID": relay.run_id,
            "MLFLOW_EXPERIMENT_ID": relay.experiment_id,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
            "FETCH_ML_FORWARDED_PORT": str(port) if is_tunnelled(request) else None,
        }
    if tracking.tensorboard:
        variables["TENSORBOARD_LOG_DIR"] = f"{folder}/tensorboard"
    if request.rank and tracking.wandb:
        variables["WANDB_MODE"] = "disabled"
    elif wandb := tracking.wandb:
        variables |= {
            "WANDB_MODE": "offline" if wandb.mode == "offline" else "online",
            "WANDB_PROJECT": wandb.project or request.name,
            "WANDB_ENTITY": wandb.entity,
            "WANDB_RUN_ID": request.job,
            "WANDB_NAME": request.name,
            "WANDB_RESUME": None if wandb.mode == "offline" else "allow",
            "WANDB_DIR": folder,
            "WANDB_ERROR_REPORTING": "false",
        }
    return {name: value for name, value in variables.items() if value}
