"""The run folder holds only whole checkpoints, and logs up to some length."""

import asyncio
import itertools
import os
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fetchml_ray import JobSpec
from fetchml_ray.driver.data.changes import Changes
from fetchml_ray.model.outputs import Listing
from fetchml_ray.store.incoming import Incoming
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system.scan import FILE, FOLDER, LINK, PathInfo
from tests.keeping.test_custody import on_the_worker
from tests.simulation.node import torn_checkpoints
from tests.simulation.world import simulated

NOW = 1000


def outputs(files):
    """From `{path: (size, seconds ago)}`, with the folders above them."""
    found = {}
    for name, (size, age) in files.items():
        found |= {f"results/{above}": PathInfo(FOLDER) for above in Path(name).parents[:-1]}
        found[f"results/{name}"] = PathInfo(FILE, size, int((NOW - age) * 1e9), 0o644)
    return found


def changes(found, present=None, writing=(), signalled=(), **keys):
    listing = Listing(
        outputs(found),
        writing=[f"results/{name}" for name in writing],
        at_ns=NOW * 10**9,
        signalled_ns=[(NOW - age) * 10**9 for age in signalled],
    )
    return Changes(JobSpec(command=["true"], code=None, **keys), listing, outputs(present or {}))


def synced(*arguments, **keys):
    (found := changes(*arguments, **keys)).hold_unfinished()
    return found.outcome()


OLD = {"checkpoint-500/model.safetensors": (9, 500), "checkpoint-500/config.json": (2, 500)}


@pytest.mark.parametrize(
    ("found", "writing"),
    [
        ({"checkpoint-1000/model.safetensors": (9, 20), "checkpoint-1000/optimizer.pt": (1, 9)}, 1),
        ({"checkpoint-1000/vocab.txt": (9, 20), "checkpoint-1000/config.json": (2, 1)}, 0),
        ({"latest": (9, 0), "global_step9/mp_rank_00_model_states.pt": (9, 1)}, 0),
        ({"dcp/.metadata": (9, 20), "dcp/__1_0.distcp": (1, 9)}, 1),
        ({"last.ckpt/meta.pt": (9, 20), "last.ckpt/checkpoint/rank_0.pt": (1, 9)}, 1),
    ],
    ids=["transformers", "between two files", "deepspeed", "distributed", "lightning"],
)
def test_a_folder_arrives_whole_and_the_one_it_replaces_stays_until_then(found, writing):
    assert synced(found, OLD, list(found)[-1:] * writing) == outputs(OLD)
    finished = {name: (size, age + 10) for name, (size, age) in found.items()}
    assert synced(finished, OLD) == outputs(finished)


def test_resume_names_a_folder_as_a_checkpoint():
    found, resume = {"state/a": (1, 20), "state/b": (1, 0)}, {"if_exists": "state", "args": ["x"]}
    assert synced(found, resume=resume) == {}
    assert synced(found) == outputs(found)


def test_a_link_to_an_unfinished_checkpoint_waits_with_it():
    found = changes({"epoch=3.ckpt": (1, 0)}, writing=["epoch=3.ckpt"])
    found.found["results/last.ckpt"] = PathInfo(LINK, target="epoch=3.ckpt")
    found.hold_unfinished()
    assert found.outcome() == {}


def test_a_file_that_is_always_open_holds_up_nothing_else():
    before = {f"epoch{number}.pt": (9, 900 - 100 * number) for number in range(4)}
    found = {"epoch4.pt": (9, 10), "train.log": (9, 0), "study.db": (9, 0)}
    kept = synced(found, before, writing=["study.db", "train.log"])
    assert sorted(kept) == ["results/epoch3.pt", "results/epoch4.pt", "results/train.log"]


@pytest.mark.parametrize(
    ("exit_code", "size", "age", "keys", "held"),
    [
        (143, 100, 0, {"writing": ["last.pt"], "signalled": [0]}, True),
        (0, 100, 0, {"writing": ["last.pt"], "signalled": [1]}, False),
        (143, 100, 0, {"signalled": [2]}, False),
        (1, 40, 2, {}, True),
        (1, 40, 200, {}, False),
        (137, 40, 0, {}, True),
        (137, 100, 0, {}, False),
    ],
    ids=["cut", "finished", "saved on the signal", "disk full", "long ago", "killed", "as long"],
)
def test_an_end_in_mid_save_leaves_the_last_whole_version(exit_code, size, age, keys, held):
    found = changes({"last.pt": (size, age)}, {"last.pt": (100, 500)}, **keys)
    found.hold_cut_short(exit_code)
    assert found.outcome() == (found.present if held else found.found)


_NAMES = st.sampled_from(["a", "last.pt", "ckpt-1", "x.log"])
_FILES = st.dictionaries(
    st.lists(_NAMES, min_size=1, max_size=3).map("/".join),
    st.tuples(st.integers(0, 2), st.sampled_from([0, 100])),
).map(
    lambda files: {p: v for p, v in files.items() if not any(o.startswith(f"{p}/") for o in files)}
)


@settings(max_examples=60)
@given(_FILES, _FILES, st.data())
def test_the_outcome_is_a_folder_and_has_no_file_that_is_open(found, present, data):
    writing = data.draw(st.lists(st.sampled_from(sorted(found)))) if found else []
    kept, before = synced(found, present, writing), outputs(present)
    for path in kept:
        parent = path.rpartition("/")[0]
        assert parent == "results" or kept[parent].kind == FOLDER
    for path in (f"results/{name}" for name in writing if not name.endswith(".log")):
        assert kept.get(path) in (None, before.get(path))


@pytest.mark.parametrize("saves", ["file", "folder"])
@pytest.mark.parametrize("node", ["head", "worker"])
@simulated("head", "worker", sync_interval=5)
async def test_the_heads_checkpoint_is_whole_at_every_moment_and_keeps_up(world, node, saves):
    await world.post("drain", node="head" if node == "worker" else "worker")
    id = await world.submit(seconds=200, saves=saves)
    results, seen = world.home.runs / id / "results", set()
    for _ in range(400):
        await asyncio.sleep(0.3)
        assert torn_checkpoints(results) == []
        assert len(list(results.glob("checkpoint-*"))) <= 2
        seen |= {file.read_text() for file in results.rglob("*.pt")}
    assert len(seen) > 10
    assert (await world.job(id)).sync.at


@simulated("head", "worker", sync_interval=5)
async def test_a_sync_that_cannot_keep_up_says_so(world):
    id, _ = await on_the_worker(world, seconds=300, saves="file")
    world.cluster.rule = lambda name, _: "hang" if name == "ReadOutputs" else None
    await asyncio.sleep(30)
    assert "cannot keep up" in (await world.job(id)).notices[0]
    world.cluster.rule = lambda *_: None
    await asyncio.sleep(90)
    assert (await world.job(id)).notices == []


@pytest.mark.parametrize(("name", "arrives"), [("epoch{}.pt", True), ("checkpoint-{}/a.pt", False)])
@simulated(sync_interval=30)
async def test_a_job_that_saves_every_second_is_synced_or_told(world, name, arrives):
    process = await world.running(id := await world.submit(seconds=1000))
    for number in range(700):
        (file := process.folder.results / name.format(number)).parent.mkdir(exist_ok=True)
        file.touch()
        os.utime(file, (time.time(), time.time()))
        (process.folder.results / name.format(number - 1)).unlink(missing_ok=True)
        await asyncio.sleep(1)
    assert any((world.home.runs / id).glob("results/**/*.pt")) == arrives
    assert any("is not being synced" in each for each in (await world.job(id)).notices) != arrives


@simulated("head", "worker", sync_interval=5)
async def test_only_the_new_part_of_a_long_log_travels(world):
    id, process = await on_the_worker(world, seconds=300)
    log, copy = process.folder.results / "steps.csv", world.home.runs / id / "results/steps.csv"
    log.write_bytes(os.urandom(30_000_000))
    await world.until(copy.exists)
    before = world.cluster.calls["ReadOutputs"]
    with log.open("ab") as stream:
        stream.write(b"more")
    await world.until(lambda: copy.stat().st_size == 30_000_004)
    assert (copy.read_bytes(), world.cluster.calls["ReadOutputs"] - before) == (log.read_bytes(), 2)


def test_a_commit_that_is_cut_off_at_any_step_is_finished_or_undone(tmp_path, monkeypatch):
    def commit(run, age):
        wanted = outputs({f"ckpt/{name}": (1, age) for name in "abc"})
        files, incoming = {p: i for p, i in wanted.items() if i.kind == FILE}, Incoming(run)
        incoming.prepare(files)
        for path, info in files.items():
            incoming.draft(path, info).write_text(str(age))
        incoming.commit(wanted, files, {})

    real = os.replace
    for cut in range(5):
        (run := RunFolder(tmp_path / str(cut))).create()
        commit(run, 1)
        steps = itertools.count()

        def replace(source, target, cut=cut, steps=steps):
            if next(steps) == cut:
                raise KeyboardInterrupt
            return real(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            with pytest.raises(KeyboardInterrupt):
                commit(run, 2)
        Incoming(run).finish_commit()
        assert {file.read_text() for file in run.path.glob("results/ckpt/*")} == {
            "2" if cut else "1"
        }
