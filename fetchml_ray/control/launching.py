"""Planning an attempt's launch, and recording in the manifest what it really gets."""

from fetchml_ray.control.preparation import Prepared
from fetchml_ray.model.manifest import GpuRecord, Manifest
from fetchml_ray.model.settings import Settings
from fetchml_ray.model.units import WHOLE
from fetchml_ray.node.facts import Facts
from fetchml_ray.node.runtimes.launch import Launch
from fetchml_ray.node.runtimes.order import Order
from fetchml_ray.node.runtimes.plan import choose_runtime, plan_launch
from fetchml_ray.scheduling.capacity import Slot


def launch_for(
    manifest: Manifest,
    number: int,
    facts: Facts,
    slot: Slot,
    prepared: Prepared,
    settings: Settings,
) -> Launch:
    spec = manifest.job_spec()
    runtime, notices = choose_runtime(spec, facts, bool(slot.cards))
    order = Order(
        job=manifest.id,
        attempt=number,
        user=manifest.user,
        spec=spec,
        runtime=runtime,
        max_log_size=settings.max_log_size,
        gpus=tuple(facts.gpus[card] for card in slot.cards),
        image=prepared.image.id if prepared.image else None,
        environment=prepared.environment.key if prepared.environment else None,
        checkpoint=prepared.checkpoint,
    )
    launch = plan_launch(order, facts)
    manifest.runtime, manifest.command = runtime, launch.command
    for notice in notices:
        manifest.notice(notice)
    if manifest.image and prepared.image:
        manifest.image.id, manifest.image.digest = prepared.image.id, prepared.image.digest
    record = manifest.environment
    if found := prepared.environment:
        record.key, record.python, record.packages = found.key, found.python, found.packages
    elif record.kind == "node":
        record.python = facts.python.version
    return launch


def gpu_records(facts: Facts, slot: Slot) -> list[GpuRecord]:
    return [
        GpuRecord(
            index=gpu.index,
            share=slot.share / WHOLE,
            uuid=gpu.uuid,
            vendor=gpu.vendor,
            model=gpu.model,
            memory=gpu.memory,
            logical=gpu.logical,
            found_by=gpu.found_by,
        )
        for gpu in (facts.gpus[card] for card in slot.cards)
    ]
