"""Proving that a GPU answers in a job's kind of container, before the job relies on it."""

from dataclasses import replace

from fetchml_ray.driver.provision.request import ProvisionRequest
from fetchml_ray.protocol import calls
from fetchml_ray.protocol.facts import Engine
from fetchml_ray.protocol.launch_request import GpuAccess, Provisioned


async def provide_gpu_access(
    request: ProvisionRequest, engine: Engine, provisioned: Provisioned
) -> GpuAccess:
    """It is tried once for each node, engine and image, and again after a failure."""
    node, key = request.node, (engine.name, provisioned.image)
    gpus = tuple(
        gpu for at, gpu in enumerate(node.facts.gpus) if gpu.devices and at not in node.failed
    )
    if not gpus:
        return GpuAccess()
    if key not in node.gpu_access:
        base = replace(provisioned)
        node.gpu_access[key] = await request.build(
            "trying a GPU from inside a container",
            (node.name, "gpu", *key),
            lambda build: node.call(
                calls.ProveGpuAccess(build, node.facts, engine.name, gpus, base)
            ),
        )
    access = node.gpu_access[key]
    if access.passed_over:
        request.manifest.notice(
            f"its GPU comes through {access.way.value}, as it did not answer {access.passed_over[0]}"
        )
    return access
