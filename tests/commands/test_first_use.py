"""A new home on a machine with nothing running, from an installed package."""

import json
import os
import subprocess

import httpx
import psutil
import pytest

from tests import needs
from tests.lab import BIN, Lab, is_alive, write
from tests.projects import commit, copy_of_package, installed

pytestmark = pytest.mark.slow


@pytest.fixture
def source(tmp_path):
    return copy_of_package(tmp_path / "source")


def test_two_first_commands_from_a_wheel_start_one_cluster_on_loopback(tmp_path, source):
    subprocess.run([BIN / "uv", "build", "-q", "--wheel", source], check=True)
    program = installed(tmp_path / "venv", *source.glob("dist/*.whl"))
    with Lab(tmp_path) as lab:
        both = [lab.start("run", "--", "echo", word, program=program) for word in ("one", "two")]
        assert [process.communicate(timeout=200)[0] for process in both] == ["one\n", "two\n"]
        processes = lab.ray_processes()
        raylets = [
            p for p in psutil.process_iter(["name", "environ"]) if p.info["name"] == "raylet"
        ]
        assert [p.info["environ"].get("FETCH_ML_HOME") for p in raylets].count(
            str(lab.home.path)
        ) == 1
        pids = {process.pid for process in processes}
        listening = {
            c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"
        }
        assert listening
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        status = json.loads(lab.cli("status", "--json").stdout)
        assert httpx.get(status["dashboard_url"] + "/api/jobs/", trust_env=False).status_code == 401
    assert not any(map(is_alive, processes))


def test_from_a_git_url_with_no_podman_a_job_runs_and_is_told_so(tmp_path, source):
    commit(source)
    program = installed(tmp_path / "venv", f"git+file://{source}")
    broken = write(tmp_path / "bin", {"podman": "#!/bin/sh\necho out of order >&2; exit 1"})
    (broken / "podman").chmod(0o755)
    with Lab(tmp_path, {"PATH": f"{broken}:{os.environ['PATH']}"}) as lab:
        done = lab.cli("run", "--", "echo", "ran", program=program)
        assert done.stdout == "ran\n"
        assert "not isolated" in done.stderr
        assert "out of order" in done.stderr
        assert lab.client.jobs()[0].manifest().runtime == "process"
        for option in (["--network", "none"], ["--runtime", "podman"], ["--image", needs.IMAGE]):
            assert "needs a container" in lab.cli("submit", *option, "--", "true", code=2).stderr
