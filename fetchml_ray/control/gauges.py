"""The value of every counter and gauge, now."""

from fetchml_ray.control.context import Context
from fetchml_ray.control.meters import Values
from fetchml_ray.system.units import WHOLE


def current_values(context: Context) -> dict[str, Values]:
    books, settings = context.scheduler.state, context.settings
    per_gpu, limit = settings.gpu_slots_per_gpu, settings.max_running
    cards: Values = {
        (name, str(index)): free * per_gpu / WHOLE
        for name, room in books.free.items()
        for index, free in enumerate(room.gpus)
    }
    return {
        **context.meters.totals,
        "tasks_active": {(): len(books.allocations)},
        "tasks_queued": {(): len(books.jobs) - len(books.allocations)},
        "cpus": {(name,): node.cpus / WHOLE for name, node in books.nodes.items()},
        "cpus_free": {(name,): room.cpus / WHOLE for name, room in books.free.items()},
        "gpu_slots": dict.fromkeys(cards, per_gpu),
        "gpu_slots_free": cards,
        "concurrency_limit": {
            (): sum(n.cpus // WHOLE for n in books.nodes.values()) if limit is None else limit
        },
    }
