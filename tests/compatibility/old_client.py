"""Uses the Python API against the driver in FETCH_ML_ADDRESS. `upgrade` runs it on the release."""

import sys
from pathlib import Path

import fetchml_ray as fm


def square(x):
    return {"square": x * x}


def main(project, destination):
    client, spec = fm.connect(), fm.JobSpec.load(project, params={"lr": 3})
    job = client.submit(spec, key="from-python")
    assert client.submit(spec, key="from-python") == job, "the same key gave another job"
    assert b"".join(job.follow()) == b"data\nloss: 3\n", job.logs()
    assert job.wait(120).state is fm.State.SUCCEEDED, job.manifest().message
    assert (job.logs(), job.metrics()) == ("data\nloss: 3\n", {"loss": 3}), job.manifest()
    assert [value for _, value in job.history()["loss"]] == [3], job.history()
    assert (job.get(destination) / "results/model").read_text() == "3\n"
    assert job.verify() == {}, job.verify()
    assert job in client.jobs("succeeded"), "the job is not listed"
    assert client.status()["running"] is True

    many = client.submit_many([spec.changed(params={"lr": lr}) for lr in (4, 5)])
    assert sorted(each.metrics()["loss"] for each in fm.as_completed(many, 120)) == [4, 5]
    assert client.submit(square, 3, code=None).result(120) == {"square": 9}

    endless = client.submit(fm.JobSpec(code=None, shell="sleep 600", stop={"grace": 1}))
    endless.cancel()
    assert endless.wait(120).state is fm.State.CANCELLED, endless.manifest().message
    endless.remove()
    try:
        endless.manifest()
    except fm.NotFound:
        pass
    else:
        raise AssertionError("a removed job is still shown")

    sweep = client.sweep(spec, {"lr": fm.uniform(0, 1)}, trials=2, metric="loss", mode="min")
    assert sweep.wait(120) is fm.State.SUCCEEDED, sweep.message
    assert sweep.best() == min(sweep.jobs(), key=lambda trial: trial.params["lr"]), str(sweep)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
