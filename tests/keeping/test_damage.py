"""Stored content is checked when it is used, refused if damaged, and healed."""

from fetchml_ray.content.blobs import BlobStore, digest_of
from tests.simulation.world import simulated

CODE = digest_of(b"print()")


def damage(store, digest, data=b"prinT()"):
    store.path(digest).chmod(0o644)
    store.path(digest).write_bytes(data)


async def refuses_damaged_code_until_it_is_submitted_again(world, node):
    await world.post("drain")
    id = await world.submit()
    damage(BlobStore(world.home.content), CODE)
    await world.post("drain", undo=True)
    await world.post("drain", node=node)
    job = await world.ended(id)
    assert (job.state, job.attempts) == ("failed", [])
    assert "'train.py' was damaged; submit it again" in job.message
    assert (await world.ended(await world.submit())).state == "succeeded"


@simulated("head", "worker")
async def test_changed_code_never_runs(world):
    await refuses_damaged_code_until_it_is_submitted_again(world, "worker")


@simulated("head", "worker")
async def test_changed_code_never_reaches_another_node(world):
    world.cluster.nodes["head"].disk_full = True
    await world.until(lambda: world.services.admin.nodes.nodes["head"].health.problem)
    await refuses_damaged_code_until_it_is_submitted_again(world, "head")


@simulated()
async def test_a_submit_heals_what_no_job_has_yet_found_damaged(world):
    tree = (await world.ended(await world.submit())).code.tree
    store = BlobStore(world.home.content)
    damage(store, CODE)
    damage(store, tree, b"{")
    assert (await world.ended(await world.submit())).state == "succeeded"
    assert store.read(CODE) == b"print()"


@simulated("head", "worker")
async def test_a_nodes_damaged_copy_is_replaced_from_the_head(world):
    await world.post("drain", node="head")
    await world.ended(await world.submit())
    damage(store := world.cluster.nodes["worker"].facts.work.content, CODE)
    assert (await world.ended(await world.submit())).state == "succeeded"
    assert store.read(CODE) == b"print()"


@simulated()
async def test_gc_names_a_damaged_list_and_deletes_none_of_its_files(world):
    tree = (await world.ended(await world.submit())).code.tree
    damage(store := BlobStore(world.home.content), tree, b'{"format')
    assert (await world.post("gc"))["damaged"] == [tree]
    assert store.read(CODE) == b"print()"
