"""The commands, as whole processes."""

import json
import signal
import subprocess
import sys

import pytest

from tests.lab import GATE, Lab, python, until, write


def test_run_streams_the_log_and_exits_with_the_jobs_code(lab):
    done = lab.cli(
        "run", "--memory", "1GB", "--", "sh", "-c", "echo out; echo err >&2; exit 3", code=3
    )
    assert done.stdout == "out\nerr\n"
    assert "1 GB of memory" in done.stderr


@pytest.mark.slow
def test_run_has_codes_of_its_own(lab):
    lab.cli("run", "--timeout", "0.2s", "--grace", "1", "--", "sleep", "60", code=124)
    assert "was not found" in lab.cli("run", "--", "no-such-program", code=125).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_run_cancels_the_job(lab, number):
    process = lab.start("run", "--", "sh", "-c", GATE)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(number)
    process.communicate(timeout=60)
    assert (process.returncode, lab.client.jobs(limit=1)[0].state) == (130, "cancelled")


@pytest.mark.slow
def test_the_log_resumes_after_the_driver_is_lost(lab):
    process = lab.start("run", "--", "sh", "-c", f"{GATE}; echo done")
    assert process.stdout.readline() == "waiting\n"
    (job,) = lab.client.jobs(limit=1)
    lab.kill_driver()
    lab.release(job)
    assert (process.communicate(timeout=60)[0], process.returncode) == ("done\n", 0)
    assert len(job.manifest().attempts) == 1


def test_a_job_from_submit_to_get(lab, tmp_path):
    project = write(
        tmp_path / "project",
        {"train.py": "import os\nprint(os.environ['A'])\nopen('model', 'w').write('m')"},
    )
    id = lab.cli(
        "submit", project / "train.py", "--env", "A=[b]x", "--name", "[red]n"
    ).stdout.strip()
    lab.cli("wait", id[:8])
    assert lab.cli("logs", id, "-f").stdout == "[b]x\n"
    assert json.loads(lab.cli("ls", "--json", "-n", 1).stdout)[0]["id"] == id
    assert "[red]n" in lab.cli("ls").stdout
    assert "succeeded" in lab.cli("show", id).stdout
    lab.cli("get", id, tmp_path / "got")
    assert (tmp_path / "got/workspace/model").read_text() == "m"
    assert json.loads(lab.cli("show", id, "--json").stdout) == json.loads(
        (tmp_path / "got/manifest.json").read_text()
    )
    write(tmp_path / "got", {"workspace/model": "mine"})
    assert "--force" in lab.cli("get", id, tmp_path / "got", code=2).stderr


def test_wait_fails_unless_all_succeeded(lab):
    good, bad = lab.submit("true"), lab.submit("false")
    assert "exited with code 1" in lab.cli("wait", good.id, bad.id, code=1).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["submit", "missing-folder"], "missing-folder does not exist"),
        (["submit", "--memory", "8parsecs", "--", "true"], "not a size"),
        (["submit", "--queue", "defalt", "--", "true"], "did you mean 'default'"),
        (["submit", "--secret", "UNSET_NAME", "--", "true"], "UNSET_NAME has no value"),
        (["submit", "--after", "ffffffffffff", "--", "true"], "no job"),
        (["submit", "--cpus", "64", "--", "true"], "4 CPUs"),
        (["show", "../../token"], "no job"),
        (["cancel", "ffffffffffff"], "no job"),
    ],
)
def test_bad_input_is_named_and_queues_nothing(lab, arguments, words):
    before = lab.client.jobs(limit=1)
    assert words in lab.cli(*arguments, code=2).stderr
    assert lab.client.jobs(limit=1) == before


@pytest.mark.parametrize(
    ("name", "words"), [("fetchml.yaml", "limit of 256 KB"), ("weights.bin", "limit of 500 MB")]
)
def test_a_huge_file_is_refused_under_a_memory_cap(lab, tmp_path, name, words):
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(2**36)
    capped = [
        "-c",
        'ulimit -d 300000; exec "$@"',
        "sh",
        lab.program,
        "submit",
        tmp_path,
        "--",
        "true",
    ]
    assert words in lab.cli(*capped, program="sh", code=2).stderr


@pytest.mark.slow
def test_a_dry_run_prints_the_plan_and_starts_nothing(tmp_path, podman):
    lab = Lab(tmp_path)
    plan = json.loads(
        lab.cli("run", "--dry-run", "--json", "--param", "a=1e-3", "--", "echo", "{a}").stdout
    )
    assert plan["launch"]["command"] == ["echo", "1e-3"]
    assert "--cap-drop=all" in plan["launch"]["argv"]
    assert not json.loads(lab.cli("status", "--json", code=1).stdout)["running"]


def test_doctor_says_how_to_get_a_sandbox(tmp_path):
    said = Lab(tmp_path, {"PATH": str(tmp_path)}).cli("doctor").stdout
    assert "podman is not installed" in said
    assert "Fix: install podman" in said


def test_a_given_address_never_falls_back(lab):
    address = lab.home.endpoint().address
    refused = lab.cli(
        "submit",
        "--",
        "true",
        variables={"FETCH_ML_ADDRESS": address, "FETCH_ML_TOKEN": "x"},
        code=2,
    )
    assert "token" in refused.stderr


def test_login_lets_another_home_use_the_driver(lab, tmp_path):
    laptop = Lab(tmp_path)
    laptop.cli("login", lab.home.endpoint().address, variables={"FETCH_ML_TOKEN": lab.home.token})
    assert laptop.cli("run", "--", "echo", "remote").stdout == "remote\n"
    assert laptop.home.login.stat().st_mode & 0o077 == 0
    assert not laptop.home.ray_node.exists()


def test_the_client_never_imports_ray(lab):
    source = """
        import sys, fetchml_ray as fm, fetchml_ray.cli.main
        job = fm.connect().submit(fm.JobSpec(code=None, command="true"))
        print(job.wait().state, "ray" in sys.modules)
    """
    said = subprocess.check_output(
        [sys.executable, *python(source)[1:]], env=lab.variables, text=True
    )
    assert said == "succeeded False\n"


def test_cancelling_another_users_job_needs_force(lab):
    job = lab.hold()
    other = {"FETCH_ML_USER": "user2"}
    assert "--force" in lab.cli("cancel", job.id, variables=other, code=2).stderr
    lab.cli("cancel", job.id, "--force", variables=other)
    until(lambda: job.state == "cancelled")


def test_down_refuses_while_jobs_run(lab):
    job = lab.hold()
    assert job.id in lab.cli("down", code=2).stderr
    lab.succeeded(lab.release(job))
