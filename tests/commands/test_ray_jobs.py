"""`ray job submit -- fetchml run`, on the embedded cluster and on one from `ray start`."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest

from fetchml_ray.cluster.loopback import private_home
from fetchml_ray.system.files import token_in
from tests.lab import BIN, GATE, Lab, processes_of, until, write

pytestmark = pytest.mark.slow


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("stock"))
    token_in(lab.folder / "ray-token")
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as temp:
        flags = {"port": port, "dashboard-port": free_port(), "ray-client-server-port": free_port()}
        flags |= {"dashboard-agent-listen-port": free_port(), "num-cpus": 2, "temp-dir": temp}
        flags |= {"object-store-memory": 2**27, "min-worker-port": 0, "max-worker-port": 0}
        start = [
            BIN / "ray",
            "start",
            "--head",
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        host = subprocess.Popen(
            [sys.executable, "-m", "fetchml_ray.cluster.embedded.host", *start],
            env=lab.variables | private_home(lab.folder / "ray-home"),
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            assert host.stdout.readline()
            lab.dashboard = f"http://127.0.0.1:{flags['dashboard-port']}"
            with lab:
                yield lab
            assert host.poll() is None, "`down` stopped a cluster that it did not start"
        finally:
            host.terminate()
            host.wait()


@pytest.fixture(params=["lab", "stock"])
def cluster(request):
    lab = request.getfixturevalue(request.param)
    address = getattr(lab, "dashboard", None) or lab.client.status()["dashboard_url"]

    def ray_job(*arguments, **options):
        return lab.cli(
            "job", *arguments, program=BIN / "ray", variables={"RAY_ADDRESS": address}, **options
        )

    return lab, ray_job


def test_log_and_outcome_are_mirrored(cluster, tmp_path):
    lab, ray_job = cluster
    write(tmp_path, {"train.py": "print('from the ' + 'script')\nraise SystemExit(3)"})
    done = ray_job(
        "submit", "--working-dir", ".", "--", "fetchml", "run", "train.py", cwd=tmp_path, code=1
    )
    assert "from the script" in done.stdout
    assert "exit code 3" in done.stdout
    job = lab.client.jobs(limit=1)[0]
    assert (job.name, job.manifest().exit_code) == ("train", 3)


def test_stopping_the_ray_job_cancels_ours(cluster, tmp_path):
    lab, ray_job = cluster
    name = f"stop-{os.getpid()}"
    write(
        tmp_path,
        {"fetchml.yaml": f"name: {name}\nshell: |\n  trap '' TERM; {GATE}\nstop: {{grace: 4}}"},
    )
    ray_job(
        "submit",
        "--no-wait",
        "--submission-id",
        name,
        "--working-dir",
        ".",
        "--",
        "fetchml",
        "run",
        cwd=tmp_path,
    )
    (job,) = until(
        lambda: (
            lab.client.connection.is_up()
            and [j for j in lab.client.jobs(limit=1) if j.name == name]
        )
    )
    lab.printed(job, "waiting")
    ray_job("stop", name)
    assert job.wait(60).state == "cancelled"
    assert not processes_of(job.id)
