"""Each restriction, proved from inside a real container, as root and rootless."""

import json
import pwd
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from fetchml_ray.system.units import MB
from tests import needs
from tests.jobs.rootless import as_ordinary_user
from tests.jobs.saving import assert_saves_when_stopped
from tests.lab import Lab, processes_of, python, until

INSIDE = (Path(__file__).parent / "inside.py").read_text()


@pytest.fixture(scope="module")
def rootless():
    needs.need_image()
    with tempfile.TemporaryDirectory(prefix="fetchml-rootless-", dir="/tmp") as name:
        folder = Path(name)
        subprocess.run(
            ["podman", "save", "-q", "-o", folder / "image.tar", needs.IMAGE], check=True
        )
        with as_ordinary_user(Lab(folder)) as lab, lab:
            lab.cli("load", "-i", folder / "image.tar", program="podman")
            yield lab.up("--cpus", 2)


def look(lab, **keys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        arguments = [str(lab.home.path / "token"), str(port)]
        if keys.get("sandbox", {}).get("network") == "host":
            source = INSIDE.replace(', "10.0.2.2"', ",")
        else:
            source = INSIDE
        job = lab.run(["python3", "-c", source, *arguments], **keys)
    return json.loads(job.logs())


def assert_default_sandbox(seen):
    assert seen["capabilities"] == 0
    assert seen["no_new_privileges"]
    assert not seen["can_chown"]
    assert (seen["writable"], seen["root_mount"], seen["home_writable"]) == (["/tmp"], "ro", True)
    assert seen["user"]
    assert seen["pid"] != 1
    assert seen["processes"] < 6
    assert not seen["sees_host_file"]
    assert (seen["reaches_host"], seen["interfaces"]) == ([], ["lo", "tap0"])
    assert seen["shared_memory"]
    assert 0 < seen["open_files"] <= 65536
    assert 0 < seen["process_limit"] <= 16384
    assert seen["niceness"] == 0


def test_the_default_sandbox(lab, container):
    assert_default_sandbox(look(lab, **container))


def test_cgroups_cap_cpus_and_memory_with_no_swap(lab, podman):
    needs.need_root()
    seen = look(lab, resources={"cpus": 0.5, "memory": "512MB"}, **podman)
    assert (seen["cpu_quota"], int(seen["memory_limit"])) == ("50000", 512 * MB)
    assert seen["swap_limit"] in ("0", seen["memory_limit"])


@pytest.mark.slow
def test_the_network_can_be_none_or_the_hosts(lab, podman):
    assert look(lab, sandbox={"network": "none"})["interfaces"] == ["lo"]
    assert look(lab, sandbox={"network": "host"})["reaches_host"] == ["127.0.0.1"]


@pytest.mark.parametrize("container", [{}, {"image": needs.IMAGE}], ids=["host-root", "image"])
@pytest.mark.slow
def test_the_default_sandbox_rootless(rootless, container):
    seen = look(rootless, resources={"cpus": 1}, **{"runtime": "podman", **container})
    assert_default_sandbox(seen)
    assert seen["cores"] == 1 or seen["cpu_quota"] == "100000"


@pytest.mark.parametrize(
    "container", [{"image": needs.IMAGE}, {"sandbox": {"uid": 1234}}], ids=["image", "uid"]
)
@pytest.mark.slow
def test_rootless_memory_limit_and_ownership(rootless, container):
    hog = python("import time\nopen('made', 'w').close()\nheld = b'x' * 2**29\ntime.sleep(60)")
    manifest = rootless.submit(hog, resources={"memory": "128MB"}, **container).wait(60)
    assert manifest.reason == "out_of_memory"
    owner = Path(manifest.workspace_dir, "made").stat().st_uid
    assert pwd.getpwuid(owner).pw_name == rootless.variables["USER"]


@pytest.mark.parametrize(
    "keys",
    [{}, {"image": needs.IMAGE}, {"sandbox": {"uid": 1234}}],
    ids=["host-root", "image", "other-uid"],
)
@pytest.mark.slow
def test_a_rootless_job_saves_when_it_is_stopped(rootless, keys):
    assert_saves_when_stopped(rootless, **keys)


@pytest.mark.parametrize("sandbox", [{"uid": 1234}, {"user_namespace": "private"}], ids=str)
@pytest.mark.slow
def test_a_job_under_other_ids_saves_when_it_is_stopped(lab, podman, sandbox):
    assert_saves_when_stopped(lab, sandbox=sandbox, **podman)


@pytest.mark.slow
def test_rootless_doctor_cleans_up_after_itself(rootless):
    assert "rootless, ran a job in the default sandbox" in rootless.cli("doctor").stdout
    assert not list(rootless.home.path.glob("doctor-*"))


@pytest.mark.slow
def test_a_rootless_job_dies_with_its_supervisor(rootless, podman):
    rootless.configure(max_losses=1)
    job = rootless.hold(**podman)
    rootless.kill_supervisor(job)
    until(lambda: not processes_of(job.id), 10)
    assert job.wait(60).reason == "supervisor_lost"
