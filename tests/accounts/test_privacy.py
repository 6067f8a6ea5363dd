"""What one member can learn of another's jobs, on the simulated cluster."""

from fetchml_ray.content.blobs import CHUNK, digest_of
from fetchml_ray.content.pack import pack
from tests.accounts.people import JUPYTER, add, members, tree_of
from tests.managing.asking import SCORED, refusal, sweep_ended
from tests.simulation.node import script
from tests.simulation.world import simulated

HIDDEN = {"name": "hidden", "tags": ["hidden"], "params": {"y": "hidden"}, "private": True}


@simulated()
async def test_a_private_job_shows_only_what_it_takes_of_the_cluster(world):
    owner, other = await members(world)
    await world.ended(ended := await owner.submit(**HIDDEN, **SCORED))
    await world.running(running := await owner.submit(**HIDDEN, **SCORED, seconds=600))
    held = await owner.submit(**HIDDEN, hold=True)
    await owner.sweep(**HIDDEN, hold=True)

    async def seen(person):
        answers = [
            await person.get(path) for path in ("jobs", "usage", "sweeps", "queue", "status")
        ]
        answers.append(await person.get("accounts", since="2000-01-01T00:00:00Z"))
        answers.append(await person.post("summaries", ids=[ended, running, held]))
        return ["hidden" in str(each) or "score" in str(each) for each in answers]

    assert await seen(owner) == [True, True, True, False, False, True, True]
    assert await seen(other) == [False] * 7
    (row,) = await other.post("summaries", ids=[held])
    assert (row["user"], row["private"], row["message"][:4]) == ("member1", True, "held")
    for asked in ({"name": "hid*"}, {"tags": ["hidden"]}, {"where": "metrics.score >= 0"}):
        assert ended in (await owner.post("search", **asked))["ids"]
        assert (await other.post("search", **asked))["ids"] == []
    assert (await other.post("search", sort=["params.y"]))["unknown"] == ["params.y"]
    assert ended in (await other.post("search", user="member1"))["ids"]


@simulated()
async def test_no_job_gets_anothers_private_files(world):
    owner, other = await members(world)
    data = await owner.tree("private data")
    keys = {"snapshot": {"source": "/d"}, "entry": {"snapshot": data}}
    job = await world.ended(await owner.submit(code="private code", private=True, **keys))
    await sweep_ended(world, sweep := await owner.sweep(private=True))
    for keys in (
        {"entry": {"rerun_of": job.id}},
        {"entry": {"rerun_of": job.id, "resume": True}},
        {"inputs": [f"{job.id[:6]}:in"]},
        {"inputs": [f"{job.id}:in"], "after_any": [job.id]},
        {"inputs": [f"{sweep}:in"]},
        {"snapshot": f"job:{job.id}"},
    ):
        assert "is private to member1" in await refusal(other.submit(**keys)), keys
    git = {"commit": "c", "dirty": False, "repository": job.code.tree}
    for keys in (
        {"entry": {"tree": job.code.tree}},
        {"entry": {"git": git}},
        {"entry": {"snapshot": data}, "snapshot": {"source": "/d"}},
    ):
        assert "is not stored" in await refusal(other.submit(**keys)), keys
    assert "no snapshot" in await refusal(other.submit(snapshot=f"id:{data[:8]}"))
    public = await other.submit()
    assert "private" in await refusal(other.get(f"jobs/{public}/diff", other=job.id))


@simulated()
async def test_knowing_a_files_hash_gives_neither_the_file_nor_word_that_it_is_stored(world):
    owner, other = await members(world)
    large = b"x" * (CHUNK + 10)
    await owner.upload(large)
    await world.ended(await owner.submit(code="private code", private=True))
    digests = [digest_of(b"private code"), digest_of(large), digest_of(b"never stored")]
    assert await other.post("content/missing", digests=digests) == digests
    (tree,) = await other.upload(tree_of("private code").encoded)
    assert "is not stored" in await refusal(other.submit(entry={"tree": tree}))
    size = len(large)
    for claim in (f"{size} {size}\n", f"{size} {size - 1}\nx", "1\nx"):
        assert await refusal(other.upload_raw(f"{digests[1]} {claim}".encode()))
    assert await other.post("content/missing", digests=digests) == digests


@simulated()
async def test_a_members_cut_upload_goes_on_and_only_they_see_it(world):
    member, other = await members(world)
    digest = digest_of(large := b"x" * (2 * CHUNK))
    await refusal(member.upload_raw(b"".join(pack([(digest, large)], {}))[:CHUNK]))
    assert await other.post("content/partial", digests=[digest]) == {}
    arrived = await member.post("content/partial", digests=[digest])
    assert arrived[digest] > CHUNK / 2
    await member.upload_raw(b"".join(pack([(digest, large)], arrived)))
    assert world.services.content.blobs.read(digest) == large
    assert await member.post("content/missing", digests=[digest]) == []


@simulated()
async def test_a_public_job_can_be_rerun_and_read_with_no_upload(world):
    owner, other = await members(world)
    keys = {"snapshot": {"source": "/d"}, "entry": {"snapshot": (data := await owner.tree("data"))}}
    job = await world.ended(await owner.submit(code="code", **keys))
    again = await other.submit(entry={"rerun_of": job.id, "tree": job.code.tree})
    ids = await other.submit(snapshot=f"id:{data[:8]}"), await other.submit(inputs=[f"{job.id}:in"])
    jobs = await world.ended(again, *ids)
    assert [(each.state, each.user) for each in jobs] == [("succeeded", "member2")] * 3
    assert jobs[1].snapshot.id == data


@simulated()
async def test_what_reads_a_private_job_is_private_and_keeps_off_the_shared_tracker(world):
    owner = await add(world, "member1")
    await world.ended(id := await owner.submit(private=True))
    for keys in ({"inputs": [f"{id}:in"]}, {"entry": {"rerun_of": id}}):
        job = await world.ended(await owner.submit(**keys))
        assert job.private
        assert f"it is private, since job {id} is" in job.notices
        tracked = owner.submit(**keys, tracking={"mlflow": True})
        assert "every member reads" in await refusal(tracked)


@simulated()
async def test_an_admins_rerun_of_a_members_job_stays_confined_and_gets_no_token(world):
    member, admin = await add(world, "member1"), await add(world, "admin1", admin=True)
    await world.ended(id := await member.submit())
    rerun = {"entry": {"rerun_of": id}}
    assert "require a sandbox" in await refusal(admin.submit(**rerun, runtime="process"))
    await world.running(again := await admin.submit(**rerun, **JUPYTER))
    assert (await world.job(again)).confined
    token = world.services.sessions.secrets.get(again)["FETCH_ML_TOKEN"]
    assert world.services.tokens.identify(token) is None


@simulated()
async def test_a_member_does_not_get_into_an_unconfined_job_that_bears_their_name(world):
    submission = await world.uploaded(user="member1", runtime="process", **JUPYTER)
    await world.running(id := await world.post("workspaces", name="w", submission=submission))
    sweep = await world.upload_and_post("sweeps", user="member1", sweep={"space": {"x": [1]}})
    member = await add(world, "member1")
    opening = member.post(f"jobs/{id}/session/open", session="s", user="member1")
    assert "not submitted with a member's token" in await refusal(opening)
    assert "not submitted" in await refusal(member.post(f"sweeps/{sweep}/reopen"))
    (theirs,), (own,) = (
        await member.get("workspaces", user="x"),
        await world.get("workspaces", user="member1"),
    )
    assert (theirs["token"], theirs["url"], bool(own["token"])) == (None, None, True)
    assert await member.cancel(id) == [id]


@simulated()
async def test_a_members_rerun_does_not_stand_in_for_anothers_failed_job(world):
    owner, other = await members(world)
    parent = await owner.submit(command=script(codes=[3]))
    await world.ended(parent, child := await owner.submit(inputs=[f"{parent}:in"]))
    await world.ended(await other.submit(entry={"rerun_of": parent}))
    again = {"entry": {"rerun_of": child}, "inputs": [f"{parent}:in"]}
    assert "first run `fetchml rerun" in await refusal(owner.submit(**again))
    await world.ended(own := await owner.submit(entry={"rerun_of": parent}))
    assert (await world.ended(await owner.submit(**again))).inputs[0].job == own


@simulated()
async def test_members_share_no_environment_or_download_cache_with_anyone(world):
    owner, other = await members(world)
    keys = {"environment": {"packages": ["six"]}, "cache": True}
    ids = [await each.submit(**keys) for each in (owner, other)]
    ids += [await world.submit(user="member1", **keys), await owner.submit(**keys)]
    jobs = await world.ended(*ids)
    environments = [job.environment.key for job in jobs]
    caches = [
        next(flag for flag in world.processes_of(id)[0].launch.argv if "downloads-" in flag)
        for id in ids
    ]
    for found in (environments, caches):
        assert len(set(found)) == 3
        assert found[0] == found[3]
