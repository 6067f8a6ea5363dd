"""The variables and devices that restrict a job to its own GPUs."""

from collections.abc import Sequence

from fetchml_ray.protocol.facts import Gpu


def gpu_variables(gpus: Sequence[Gpu], in_container: bool) -> dict[str, str]:
    """Returns the variables that select the job's GPUs. Inside a container they count from 0."""
    if in_container:
        ids = [str(position) for position in range(len(gpus))]
    else:
        # CUDA and NVML may order cards differently, and a UUID means the same to both.
        ids = [gpu.uuid if gpu.vendor == "nvidia" and gpu.uuid else str(gpu.index) for gpu in gpus]
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(ids),
        "FETCH_ML_GPU_IDS": ",".join(str(gpu.index) for gpu in gpus),
    }
    if not gpus or gpus[0].vendor == "amd":
        variables["HIP_VISIBLE_DEVICES"] = ",".join(ids)
    return variables


def container_devices(gpus: Sequence[Gpu], with_image: bool) -> list[str]:
    """Returns the `--device` values for the job's GPUs.

    A host root already has the node's driver libraries. An image gets NVIDIA's through CDI.
    """
    devices: list[str] = []
    for gpu in gpus:
        through_cdi = with_image and gpu.vendor == "nvidia" and not gpu.logical
        devices += [f"nvidia.com/gpu={gpu.uuid}"] if through_cdi else gpu.devices
    return list(dict.fromkeys(devices))
