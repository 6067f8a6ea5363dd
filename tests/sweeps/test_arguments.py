"""Parameters keep their types, and a sweep can pass a flag, nothing or several arguments (P12)."""

import json

from fetchml_ray import JobSpec
from tests.lab import Lab, write


def test_a_sweep_passes_a_flag_nothing_or_several_arguments(lab, tmp_path):
    job_file = """
        command: [python3, show.py, "{sizes}", "{--amp}", "{--clip}", "{--layers}", "{*sizes}"]
        sweep:
          space: {sizes: [[64, 32]], amp: [true, false], clip: [null, 0.5], layers: [[a, b c]]}
    """
    write(
        tmp_path,
        {"fetchml.yaml": job_file, "show.py": "import json, sys; print(json.dumps(sys.argv[1:]))"},
    )
    sweep = lab.client.sweep(JobSpec.load(tmp_path))
    sweep.wait(200)
    jobs = [lab.succeeded(job) for job in sweep.jobs()]
    assert {json.dumps(job.manifest().params["sizes"]) for job in jobs} == {"[64, 32]"}
    flags = [[], ["--amp"], ["--clip", "0.5"], ["--amp", "--clip", "0.5"]]
    expected = [["[64, 32]", *each, "--layers", "a", "b c", "64", "32"] for each in flags]
    assert sorted(json.loads(job.logs()) for job in jobs) == sorted(expected)


def test_set_reaches_the_keys_of_the_sweep_section(tmp_path):
    keys = [
        "--set",
        "sweep.space.b=[x, y]",
        "--set",
        "sweep.sampler=grid",
        "--set",
        "sweep.trials=3",
    ]
    command = ["sweep", tmp_path, "--dry-run", "--json", "--grid", "a=1,2", *keys, "--", "true"]
    trials = json.loads(Lab(tmp_path).cli(*command).stdout)
    assert trials == [{"b": "x", "a": 1}, {"b": "x", "a": 2}, {"b": "y", "a": 1}]
