"""A lab's afternoon: ended jobs, a sweep, running jobs on two nodes, and a queue behind them."""

import math
import random
import struct
import zlib
from types import SimpleNamespace

from tests.pages.site import UNTIL_TOLD

NODES = {"gpu-1": (32, 2), "gpu-2": (32, 2)}
SETTINGS = {
    "queues": {"default": {}, "urgent": {"priority": 10, "per_user": {"max_gpus": 2}}},
}
METRICS = {"metrics": {"patterns": {"loss": r"loss: (\S+)", "accuracy": r"accuracy: (\S+)"}}}
MARKUP = "<img src=x onerror=window.ran=1><script>window.ran=1</script>"
SVG = '<svg xmlns="http://www.w3.org/2000/svg" onload="window.ran=1"><circle r="9"/></svg>'


def training_log(lr, epochs):
    """The loss falls fastest, and furthest, at a rate of 0.01."""
    chance, off, lines = random.Random(lr), abs(math.log10(lr) + 2), []
    for epoch in range(1, epochs + 1):
        loss = 0.1 + 0.25 * off + 2 * math.exp(-6 * epoch / epochs / (1 + off))
        loss *= chance.uniform(0.97, 1.03)
        lines.append(f"epoch {epoch}  loss: {loss:.4f}  accuracy: {1 - loss / 3:.4f}\n")
    return "".join(lines)


def png(side):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + bytes((x ^ y) % 256 for x in range(side)) for y in range(side))
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))
    )


def build(site):
    """Returns the ids by their parts in it."""
    ids = SimpleNamespace()
    _ended_jobs(site, ids)
    _sweep(site, ids)
    site.ended(ids.fast, ids.slow, ids.failed, ids.hostile)
    _queue(site, ids)
    return ids


def _ended_jobs(site, ids):
    resnet = {"user": "user1", "name": "resnet", "tags": ["baseline"], **METRICS}
    resnet |= {"resources": {"gpus": 0.5}}
    params = {"lr": 0.01, "decay": 1.0, "seed": 2**53 + 1}
    ids.fast = site.submit(**resnet, params=params, code="print('one')")
    ids.slow = site.submit(**resnet, params=params | {"lr": 0.001}, code="print('two')")
    ids.failed = site.submit(user="user2", name="bert-finetune", codes=[3], secrets=["KEY"])
    ids.hostile = site.submit(user="user2", name=MARKUP, params={"note": MARKUP})
    site.write_log(ids.fast, training_log(0.01, 1500))
    site.write_log(ids.slow, training_log(0.001, 900) + "loss: nan\nloss: 0.6\n")
    site.write_log(ids.hostile, f"{MARKUP}\n")
    results = site.process(ids.hostile).folder.results
    for name, content in {
        "report.html": MARKUP.encode(),
        "drawing.svg": SVG.encode(),
        "fake.png": MARKUP.encode(),
        "plot.png": png(200),
        "model.pt": bytes(range(256)) * 9,
        "long.txt": b"0123456789\n" * 100_000,
        "caf\udce9 #1 100%.txt": b"an odd name",
    }.items():
        (results / name).write_bytes(content)
    for job in (ids.fast, ids.slow, ids.failed, ids.hostile):
        site.finish(job)


def _sweep(site, ids):
    space = {"lr": {"loguniform": [1e-4, 1]}, "optimizer": ["adam", "sgd"]}
    sweep = {"space": space, "trials": 8, "metric": "loss", "mode": "min"}
    keys = {"user": "user3", "name": "lr-search", "sweep": sweep, **METRICS, **UNTIL_TOLD}
    keys["code"] = (
        "import os; print(os.environ['FETCH_ML_PARAM_LR'], os.environ['FETCH_ML_PARAM_OPTIMIZER'])"
    )
    ids.sweep = site.do(site.world.upload_and_post("sweeps", **keys))

    async def all_queued():
        trials = (await site.world.get(f"sweeps/{ids.sweep}"))["trials"]
        return len(trials) == 8 and trials

    trials = site.do(site.world.until(all_queued))
    for trial in trials:
        site.write_log(trial["id"], training_log(trial["params"]["lr"], 20))
        site.finish(trial["id"])
    site.ended(*(trial["id"] for trial in trials))


def _queue(site, ids):
    def submit(user, name, gpus, **keys):
        return site.submit(user=user, name=name, resources={"gpus": gpus, "cpus": 4}, **keys)

    ids.whole = submit("user2", "llama-lora", 2, **METRICS)
    site.write_log(ids.whole, training_log(0.02, 40))
    ids.half = submit("user1", "vit-small", 0.5, tags=["paper"], **METRICS)
    ids.quarter = submit("user3", "notebook", 0.25)
    site.write_log(ids.half, training_log(0.005, 60))
    site.process(ids.quarter)
    ids.second = submit("user1", "vit-large", 2, tags=["paper"])
    ids.first = submit("user3", "diffusion", 2, priority=5)
    ids.follower = site.submit(user="user2", name="evaluate", after=[ids.whole])
