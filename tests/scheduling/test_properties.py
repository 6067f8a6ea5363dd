"""Random histories: no slot is overbooked, each job ends exactly once, and nothing starves."""

import random

import pytest

from fetchml_ray.model.states import Reason
from fetchml_ray.scheduling import events as ev
from fetchml_ray.scheduling.policy import Limit, QueuePolicy
from fetchml_ray.system.units import GB, WHOLE
from tests.scheduling.world import World, node

SIZES = [
    {},
    {"cpus": 3},
    {"gpus": 0.3},
    {"gpus": 0.6},
    {"gpus": 1},
    {"gpus": 2},
    {"gpus": 4},
    {"gpu_memory": 6 * GB},
]
ENDINGS = [None, None, None, Reason.EXIT_CODE, Reason.SUPERVISOR_LOST, Reason.NODE_LOST]


@pytest.mark.parametrize("seed", range(60))
def test_any_history(seed):
    chance = random.Random(seed)
    queues = {
        "q": QueuePolicy(0, Limit(running=5)),
        "r": QueuePolicy(1, per_user=Limit(gpus=4 * WHOLE)),
    }
    world = World(node("a", 4, 2), node("b", 8, 4, 24 * GB), node("c", 2), queues=queues)
    for step in range(500):
        action, live = chance.random(), [id for id in world.jobs if id not in world.ended]
        if action < 0.15:
            world.add(
                f"j{step}",
                **chance.choice(SIZES),
                user=chance.choice("uvw"),
                queue=chance.choice("qr"),
                priority=chance.choice([0, 0, 1]),
                preemptible=chance.random() < 0.4,
                retries=chance.choice([0, 2]),
                after=tuple(chance.sample(live, 1)) if live and chance.random() < 0.15 else (),
            )
        elif action < 0.18 and live:
            world.tell(ev.StopAsked(chance.choice(live), Reason.CANCELLED))
        elif action < 0.19:
            name = chance.choice("abc")
            world.tell(ev.NodeDown(name))
            world.tell(ev.NodeUp(world.nodes[name]))
        elif action < 0.21 and live:
            world.tell(ev.Ended(chance.choice(live), 99, None))
        elif action < 0.36 and world.running:
            world.end(chance.choice(list(world.running)), chance.choice(ENDINGS))
        elif world.pending:
            world.answer(chance.choice(world.pending), trouble=chance.random() < 0.15)
        assert sum(world.jobs[id].shape.queue == "q" for id in world.held) <= 5
    world.settle()
    while world.running:
        world.finish(chance.choice(list(world.running)))
    assert world.ended.keys() == world.jobs.keys()
    assert not world.scheduler.state.jobs
    assert all(world.scheduler.state.free[name] == each.empty for name, each in world.nodes.items())


@pytest.mark.parametrize("seed", range(30))
def test_a_large_job_starts_though_small_ones_keep_coming(seed):
    chance = random.Random(seed)
    world = World(node("a", 16, 4), node("b", 16, 4))

    def small(id):
        world.submit(id, gpus=chance.choice([0.25, 0.5, 1]), user=chance.choice("uvw"))

    for number in range(14):
        small(f"early{number}")
    world.submit("large", gpus=4, user=chance.choice("uvw"))
    for number in range(100):
        small(f"late{number}")
        small(f"later{number}")
        world.finish(chance.choice(list(world.running)[:3]))
        if "large" in world.started:
            break
    assert "large" in world.started
