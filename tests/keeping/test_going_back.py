"""Where nothing shows whether a save is whole, the job tries it and keeps the one before."""

import asyncio

import pytest

from tests.keeping.saving import Attempt, first, rerun, saves_of, torch_file, trainer_files
from tests.seeds import seeds
from tests.simulation.world import Failed, simulate, simulated

two_nodes = simulated("head", "worker")
RESUME = {"if_exists": "out/checkpoint-*", "args": ["--resume", "{checkpoint}"]}


async def with_a_cut_unknown_file(world, **keys):
    """Returns a second attempt, which has been given a file that an exception cut short."""
    job = await Attempt.start(world, retries=1, **keys)
    await job.write({"state.ckpt": "all of step 1"})
    await asyncio.sleep(70)
    assert await job.synced() == {"state.ckpt": "whole"}
    await job.write({"state.ckpt": "half"})
    return await job.next(1)


@two_nodes
async def test_a_failure_on_an_unproven_save_goes_back_one_and_spends_no_retry(world):
    second = await with_a_cut_unknown_file(world)
    assert second.read("state.ckpt") == b"half"
    assert await second.synced() == {
        "earlier/1/workspace/state.ckpt": "whole",
        "state.ckpt": "unproven",
    }
    third = await second.next(1)
    assert third.read("state.ckpt") == b"all of step 1"
    assert "goes back to the version before it with no retry spent" in await third.notices()
    assert await third.synced() == {
        "state.ckpt": "whole",
        "recovered/attempt-2/workspace/state.ckpt": "failed",
    }
    world.crash()
    await third.end(1)
    job = await world.ended(third.id)
    assert (job.state, [each.went_back for each in job.attempts]) == (
        "failed",
        [False, True, False],
    )
    assert (await world.get(f"jobs/{job.id}/verify"))["problems"] == {}
    assert not (world.home.runs / job.id / "earlier").exists()


@pytest.mark.parametrize("name", ["state.dat", "run/params.npz", "checkpoint.json.gz", "model.pkl"])
@two_nodes
async def test_other_kinds_of_file_go_back_too(world, name):
    job = await Attempt.start(world, retries=1)
    await job.write({name: "all of step 1"})
    await job.synced()
    await job.write({name: "half"})
    assert (await (await job.next(1)).next(1)).read(name) == b"all of step 1"


@pytest.mark.parametrize("steps", seeds(16, quick=0))
def test_the_driver_may_crash_at_any_step_of_going_back(steps):
    async def scenario(world):
        world.add_node("head")
        await world.start()
        second = await with_a_cut_unknown_file(world)
        world.crash_after_steps = world.steps + steps
        third = await second.next(1)
        assert third.read("state.ckpt") == b"all of step 1"
        assert (world.home.runs / third.id / "recovered/attempt-2/workspace/state.ckpt").exists()

    simulate(scenario)


@pytest.mark.slow
def test_going_back_works_with_object_storage_and_in_a_rerun(s3):
    async def scenario(world):
        world.add_node("head")
        await world.start()
        second = await with_a_cut_unknown_file(world)
        await world.cancel(second.id)
        await world.ended(second.id)
        resumed = await rerun(world, second.id)
        s3.bucket(f"{s3.address}/{world.home.id}/runs/{second.id}").keep_only()
        world.promises.forget(second.id)
        assert (await resumed.next(1)).read("state.ckpt") == b"all of step 1"

    simulate(scenario, storage=s3.address)


@two_nodes
async def test_an_attempt_that_saves_again_or_is_preempted_does_not_go_back(world):
    third = await (await with_a_cut_unknown_file(world)).next("preempted")
    assert third.read("state.ckpt") == b"half"
    await third.write({"state.ckpt": "all of step 2"})
    await third.end(1)
    job = await world.ended(third.id)
    assert (len(job.attempts), job.state) == (3, "failed")
    assert (world.home.runs / job.id / "workspace/state.ckpt").read_text() == "all of step 2"


@two_nodes
async def test_a_failure_after_a_proven_save_spends_a_retry(world):
    job = await Attempt.start(world, retries=1)
    await job.write({"last.pt": torch_file(1)})
    await (await job.next(1)).end(1)
    assert len((await world.ended(job.id)).attempts) == 2


@two_nodes
async def test_a_first_folder_that_does_not_load_is_given_up_and_the_user_is_told(world):
    job = await Attempt.start(world)
    await job.write(first(2, trainer_files(10)))
    second = await job.next("preempted")
    assert second.has("out/*") == ["out/checkpoint-10"]
    third = await second.next(1)
    assert third.has("out/*") == []
    assert "so the job starts from the beginning with no retry spent" in await third.notices()


@two_nodes
async def test_an_empty_file_is_torn_only_beside_saves_that_have_bytes(world):
    job = await Attempt.start(world)
    await job.write({"only.pt": "", "e1.pt": torch_file(1), "e2.pt": ""})
    assert await job.synced() == {"only.pt": "unproven", "e1.pt": "whole", "e2.pt": "torn"}


@two_nodes
async def test_going_back_puts_the_pointer_back_too(world):
    job = await Attempt.start(world, retries=1, resume=RESUME)
    await job.write(trainer_files(10) | trainer_files(20) | {"out/latest": "20"})
    await job.synced()
    await job.write(first(3, trainer_files(30)) | {"out/latest": "30"})
    await asyncio.sleep(100)
    second = await job.next(1)
    assert second.arguments[1].endswith("checkpoint-30")
    third = await second.next(1)
    assert (third.arguments[1][-13:], third.read("out/latest")) == ("checkpoint-20", b"20")


@two_nodes
async def test_unproven_versions_keep_only_the_last_proven_one_and_the_one_before(world):
    job = await Attempt.start(world)
    await job.write({"state.ckpt": "proven"})
    await asyncio.sleep(70)
    await job.synced()
    for step in range(5):
        await job.write({"state.ckpt": f"step {step}"})
        await job.synced()
    earlier = (world.home.runs / job.id).glob("earlier/*/workspace/state.ckpt")
    assert sorted(file.read_text() for file in earlier) == ["proven", "step 3"]
    await asyncio.sleep(70)
    assert await job.synced() == {"state.ckpt": "whole"}


async def ended_with_three_saves(world):
    job = await Attempt.start(world, resume=RESUME)
    await job.write(
        trainer_files(10) | trainer_files(20) | {"best.pt": torch_file(20), "log.txt": "1"}
    )
    await job.write(first(1, trainer_files(30)))
    await job.end(1)
    return (await world.ended(job.id)).id


@pytest.mark.parametrize(
    "given", ["workspace/out/checkpoint-10", "./out/checkpoint-10/", "checkpoint-10"]
)
@two_nodes
async def test_a_rerun_goes_on_from_the_save_that_is_picked(world, given):
    id = await ended_with_three_saves(world)
    resumed = await rerun(world, id, given)
    assert resumed.arguments[1].endswith("/out/checkpoint-10")
    assert resumed.has("out/*") + resumed.has("[bl]*") == [
        "out/checkpoint-10",
        "best.pt",
        "log.txt",
    ]
    assert "the place of the later workspace/out/checkpoint-20" in await resumed.notices()
    await resumed.write(trainer_files(15))
    assert (await resumed.next("preempted")).arguments[1].endswith("/out/checkpoint-15")
    assert (await world.get(f"jobs/{id}/verify"))["problems"] == {}


@two_nodes
async def test_what_led_to_a_later_save_leads_to_the_picked_one(world):
    job = await Attempt.start(world)
    for step in (1, 2):
        await job.write({f"c/e{step}.pt": torch_file(step), "c/latest": f"c/e{step}.pt\n"})
        await job.write({"last.pt": torch_file(step)})
    (job.folder / "newest").symlink_to("c/e2.pt")
    await job.end(1)
    await world.ended(job.id)
    resumed = await rerun(world, job.id, "e1.pt")
    assert (resumed.read("last.pt"), resumed.read("newest")) == (torch_file(1), torch_file(1))
    assert (resumed.has("c/e*"), resumed.read("c/latest")) == (["c/e1.pt"], b"c/e1.pt\n")
    assert (world.home.runs / job.id / "workspace/last.pt").read_bytes() == torch_file(2)


@two_nodes
async def test_a_save_that_was_set_aside_can_be_picked(world):
    id = await ended_with_three_saves(world)
    resumed = await rerun(world, id, "recovered/attempt-1/workspace/out/checkpoint-30")
    assert resumed.has("out/checkpoint-30/*") == ["out/checkpoint-30/config.json"]
    assert "although it lacks" in await resumed.notices()


@two_nodes
async def test_an_earlier_version_of_a_file_can_be_picked(world):
    second = await with_a_cut_unknown_file(world)
    await world.cancel(second.id)
    await world.ended(second.id)
    resumed = await rerun(world, second.id, "earlier/1/workspace/state.ckpt")
    assert resumed.read("state.ckpt") == b"all of step 1"
    assert await saves_of(world, resumed.id) == {"state.ckpt": "whole"}


@two_nodes
async def test_a_path_that_is_no_save_is_refused(world):
    id = await ended_with_three_saves(world)
    for given in ("checkpoint-99", "../../ledger.db", ""):
        with pytest.raises(Failed, match=f"`fetchml checkpoints {id}` lists"):
            await rerun(world, id, given)
