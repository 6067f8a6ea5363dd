"""What the driver tells about its jobs and itself."""

import os
from dataclasses import asdict
from typing import Any

from fetchml_ray import __version__
from fetchml_ray.control.context import Context
from fetchml_ray.control.driver import Driver
from fetchml_ray.control.nodes import Member
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.states import State
from fetchml_ray.scheduling.explain import why_waiting
from fetchml_ray.scheduling.policy import Scope
from fetchml_ray.store.record import Record
from fetchml_ray.system.units import WHOLE

_SUMMARY = """
id name state reason message exit_code user queue priority sweep trial params metrics resources
submitted_at started_at finished_at
""".split()


def live_manifest(driver: Driver, record: Record) -> Manifest:
    """What a job waits for changes too often to store, so it is worked out when asked."""
    manifest, books = record.manifest, driver.context.scheduler.state
    if seen := driver.crew.observer.current.get(manifest.id):
        manifest.metrics, manifest.usage = seen.metrics.state.latest, seen.usage.get("peak", {})
        manifest.notices += seen.notices(final=False)
    if record.open_attempt and not record.open_attempt.started_at:
        manifest.attempts.pop()
    if record.verdict:
        manifest.message = "collecting its results"
    elif record.stop:
        manifest.message = f"stopping ({record.stop})"
    elif manifest.state is State.QUEUED:
        job = books.jobs.get(manifest.id)
        manifest.message = (job and why_waiting(books, job)) or "waiting for the driver to reload"
    return manifest


def summary(driver: Driver, record: Record) -> dict[str, Any]:
    return live_manifest(driver, record).model_dump(mode="json", include=set(_SUMMARY))


def usage(driver: Driver) -> list[dict[str, Any]]:
    rows = []
    for id, seen in driver.crew.observer.current.items():
        record = driver.context.ledger.get(id)
        own = {"node": record.manifest.attempts[-1].node, "usage": seen.usage.get("now", {})}
        rows.append({**summary(driver, record), **own})
    return rows


def status(driver: Driver) -> dict[str, Any]:
    context, nodes = driver.context, driver.crew.nodes
    books, settings = context.scheduler.state, context.settings
    problems = [f"node {id[:8]} cannot run jobs: {text}" for id, text in nodes.problems.items()]
    problems += filter(None, [driver.configuration.problem])
    problems += driver.crew.prebuilder.problems.values()
    if not driver.loaded:
        problems.append("the ledger could not be written, and is being reloaded; is the disk full?")
    return {
        "running": True,
        "version": __version__,
        "home": str(context.home.path),
        "driver_pid": os.getpid(),
        **context.cluster.describe(),
        "jobs": context.ledger.counts(),
        "queues": [
            {
                "name": name,
                "default": name == settings.queue_named(None),
                **queue.model_dump(),
                "running": books.usage.running[Scope(name)],
                "gpus": books.usage.gpus[Scope(name)] / WHOLE,
                "waiting": sum(len(v.jobs) for k, v in books.lines.items() if k.queue == name),
            }
            for name, queue in settings.queues.items()
        ],
        "nodes": [_node(context, m) for name, m in nodes.members.items() if name in books.nodes],
        "problems": problems,
    }


def _node(context: Context, member: Member) -> dict[str, Any]:
    books, facts = context.scheduler.state, member.facts
    node, free = books.nodes[member.name], books.free[member.name]
    return {
        "name": member.name,
        "node_id": member.machine.id,
        "hostname": facts.hostname,
        "head": member.machine.is_head,
        "work_dir": str(facts.work.path),
        "drained": books.policy.is_drained(member.name),
        "running": len(books.allocations_on[member.name]),
        "cpus": node.cpus / WHOLE,
        "cpus_free": free.cpus / WHOLE,
        "memory": node.memory,
        "memory_free": free.memory,
        "gpus": [
            {**asdict(gpu), "free": free.gpus[i] / WHOLE, "occupied": i in node.occupied}
            for i, gpu in enumerate(facts.gpus)
        ],
        "gpus_found_by": facts.gpus_found_by,
        "podman": facts.podman and facts.podman.version,
        "docker": facts.docker and facts.docker.version,
        "podman_problem": facts.podman_problem,
    }
