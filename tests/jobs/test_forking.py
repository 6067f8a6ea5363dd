"""Supervisors and keepers come from the node's fork server, and jobs do without it."""

import os
import subprocess
import sys

import psutil
import pytest

from fetchml_ray.cluster.embedded import fork_server, worker_entry
from tests.lab import command_of, is_alive, processes_of, until, write
from tests.projects import copy_of_package

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux")


def server_of(lab):
    """Waits until it listens."""

    def find():
        found = [p for p in lab.ray_processes() if "fetchml fork server" in command_of(p)]
        return found and found[0].net_connections("unix") and found[0]

    return until(find)


def parents_of(job):
    (keeper,) = [each for each in processes_of(job.id) if "runner.keeper" in command_of(each)]
    return {psutil.Process(job.manifest().attempts[-1].supervisor_pid).parent(), keeper.parent()}


def test_a_forked_job_outlives_the_server_which_is_replaced(lab):
    server, job = server_of(lab), lab.hold()
    assert parents_of(job) == {server}
    server.kill()
    until(lambda: not is_alive(server))
    assert server_of(lab) != server
    assert len(lab.succeeded(lab.release(job)).manifest().attempts) == 1


@pytest.mark.slow
def test_a_job_starts_once_while_the_server_is_frozen(lab):
    server = server_of(lab)
    server.suspend()
    try:
        job = lab.hold()
    finally:
        server.resume()
    assert server not in parents_of(job)
    lab.run(["true"])  # By then the server has come to the two callers that gave up.
    until(lambda: not [each for each in server.children() if is_alive(each)])
    assert lab.succeeded(lab.release(job)).logs().count("waiting") == 1


def test_what_is_forked_after_an_upgrade_runs_the_new_code(tmp_path):
    script = """
        import os, sys
        if __name__ == "__main__":
            from fetchml_ray.runner import keeper
            print(sys.argv[-1], os.environ["GIVEN"], getattr(keeper, "AGE", "old"), flush=True)
    """
    package = copy_of_package(tmp_path / "package")
    variables = {
        **os.environ,
        "PYTHONPATH": str(package),
        "RAY_JOB_ID": "1",
        worker_entry.RAYS_SCRIPT: str(write(tmp_path, {"worker.py": script}) / "worker.py"),
    }
    options = {"cwd": tmp_path, "text": True}
    serve = [sys.executable, "-m", fork_server.__name__, "raylet.1"]
    with subprocess.Popen(serve, env=variables, stdin=-1, stdout=-1, **options) as server:

        def start_worker(word):
            entry = [sys.executable, worker_entry.__file__, "--raylet-name=raylet", word]
            assert not subprocess.check_output(entry, env={**variables, "GIVEN": word}, **options)
            return server.stdout.readline().split()

        until((tmp_path / "raylet.1").exists)
        assert start_worker("a") == ["a", "a", "old"]
        with (package / "fetchml_ray/runner/keeper.py").open("a") as source:
            source.write("AGE = 'new'\n")
        assert start_worker("b") == ["b", "b", "new"]
    assert server.returncode == 0
