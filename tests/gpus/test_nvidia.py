"""NVIDIA GPUs, with real Ray, podman and NVML bindings over a fake driver."""

import json
import os
import shutil
import subprocess
import sys

import pynvml
import pytest

from tests import needs
from tests.gpus.machine import GpuMachine, uuid_of
from tests.gpus.test_hardware import SEE
from tests.lab import GATE, ROOT, Lab, python, until, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with GpuMachine(tmp_path_factory.mktemp("nvidia")) as made:
        yield made


@pytest.fixture(scope="module")
def faked(machine):
    with Lab(machine.folder / "lab", prefix=machine.prefix) as lab:
        yield lab.up("--cpus", 4)


@pytest.fixture
def lab(faked, machine):
    yield faked
    faked.clear()
    machine.reset()
    until(lambda: not any(gpu["problem"] for gpu in faked.client.status()["nodes"][0]["gpus"]))


def cdi_spec(machine, version="0.5.0", **edits):
    """As `nvidia-ctk cdi generate` lays it out."""
    library = {"hostPath": "/usr/lib/libcuda.so.1", "containerPath": "/usr/lib/libcuda.so.1"}
    shared = {
        "deviceNodes": [{"path": f"/dev/nvidia{name}"} for name in ("ctl", "-uvm")],
        "mounts": [{**library, "options": ["ro", "bind"]}],
        "env": ["CAME_THROUGH=cdi"],
    }
    devices = [
        {
            "name": uuid_of(card),
            "containerEdits": {"deviceNodes": [{"path": f"/dev/nvidia{1 - card}"}]},
        }
        for card in (0, 1)
    ]
    spec = {"cdiVersion": version, "kind": "nvidia.com/gpu", "devices": devices}
    write(machine.cdi, {"nvidia.json": json.dumps({**spec, "containerEdits": shared | edits})})


def test_a_job_sees_its_own_gpu_and_another_sees_none(lab):
    assert "NVML" in lab.cli("status").stdout
    show = 'echo "[$CUDA_VISIBLE_DEVICES]"'
    job = lab.run(show, resources={"gpus": 1, "gpu_type": "Fake1"}, runtime="process")
    (gpu,) = job.manifest().attempts[0].gpus
    assert (job.logs(), gpu.index, gpu.uuid, gpu.found_by) == (
        f"[{uuid_of(1)}]\n",
        1,
        uuid_of(1),
        "NVML",
    )
    assert lab.run(show, runtime="process").logs() == "[]\n"


def test_the_device_node_goes_by_the_minor_number(lab, podman):
    said = lab.cli("run", "--dry-run", "--gpus", 1, "--gpu-type", "fake1", "--", "true").stdout
    assert "--device=/dev/nvidia0" in said
    assert "/dev/nvidia1" not in said
    assert "CUDA_VISIBLE_DEVICES=0" in said


def test_no_job_starts_on_a_gpu_that_an_outsider_fills(lab, machine):
    outsider = machine.state / f"0-{os.getpid()}-15000"
    outsider.touch()
    first = lab.hold(resources={"gpus": 1}, runtime="process")
    assert first.manifest().attempts[0].gpus[0].index == 1
    second = lab.submit("true", resources={"gpus": 1}, runtime="process")
    lab.waits_for(second, "a process outside fetchml is using GPU 0")
    outsider.unlink()
    assert lab.succeeded(second).manifest().attempts[0].gpus[0].index == 0


def test_a_job_over_its_gpu_memory_is_stopped_and_its_neighbour_is_not(lab, machine):
    keys = {"resources": {"gpu_memory": "4GB", "gpu_type": "fake0"}, "runtime": "process"}
    modest = lab.printed(lab.submit(f"touch {machine.state}/0-$$-4000; {GATE}", **keys), "waiting")
    greedy = lab.submit(f"touch {machine.state}/0-$$-5000; {GATE}", **keys).wait(60)
    assert (greedy.reason, greedy.attempts[0].gpus[0].share) == ("out_of_memory", 0.25)
    assert "gpu_memory is 4 GB" in greedy.message
    until(lambda: not lab.client.status()["nodes"][0]["gpus"][0]["occupied"])
    until(lambda: modest.manifest().usage)
    peaks = lab.succeeded(lab.release(modest)).manifest().usage
    assert (peaks["gpu_memory"], peaks["gpu_percent"]) == (4000 * 2**20, 75)


HOOK_FAILS = {"hookName": "createContainer", "path": "/bin/sh", "args": ["sh", "-c", "exit 1"]}


@pytest.mark.parametrize(
    ("spec", "through_cdi"),
    [
        ({}, True),
        ({"hooks": [HOOK_FAILS]}, False),
        ({"version": "99.0.0", "additionalGids": [44]}, False),
        (None, False),
    ],
    ids=["cdi", "h1-its-hook-fails", "h2-too-new-for-podman", "no-toolkit"],
)
def test_an_image_gets_its_card_in_a_way_that_was_proven(lab, machine, spec, through_cdi):
    needs.need_image()
    lab.cli("restart")  # The driver remembers what it has proven.
    if spec is not None:
        cdi_spec(machine, **spec)
    script = python(f"{SEE}\nimport os; print(os.environ.get('CAME_THROUGH'))")
    job = lab.run(script, image=needs.IMAGE, resources={"gpus": 1, "gpu_type": "fake1"})
    assert job.logs().split() == [uuid_of(1)[4:], "cdi" if through_cdi else "None"]
    told = [each for each in job.manifest().notices if "did not answer through the toolkit" in each]
    assert len(told) == bool(spec)


def test_a_driver_that_only_the_library_path_names_reaches_the_sandbox(machine, podman, tmp_path):
    (own := tmp_path / "driver").mkdir()
    shutil.copy(machine.folder / "usr/lib/libcuda.so.1", own)
    with Lab(tmp_path, {"LD_LIBRARY_PATH": str(own)}, machine.prefix) as lab:
        script = python(f"{SEE}\nprint(open('/proc/self/maps').read())")
        said = lab.up("--cpus", 1).run(script, resources={"gpus": 1}).logs()
    assert (said.split()[0], "/fetchml/nvidia/lib/libcuda.so.1" in said) == (uuid_of(0)[4:], True)


def test_h3_a_job_does_not_start_where_cuda_cannot(lab, machine, podman):
    lab.cli("restart")
    write(machine.state, {"no-modprobe": ""})
    (machine.dev / "nvidia-uvm").unlink()
    manifest = lab.submit("true", resources={"gpus": 1}).wait(60)
    assert (manifest.state, manifest.attempts) == ("failed", [])
    assert "/dev/nvidia-uvm" in manifest.message
    assert "sudo nvidia-modprobe -u -c=0" in " ".join(lab.cli("doctor").stdout.split())
    machine.reset()
    assert lab.run(python(SEE), resources={"gpus": 1}).logs() == f"{uuid_of(0)[4:]}\n"
    assert lab.cli("doctor").stdout.count("was opened from inside a container") == 2


@pytest.mark.parametrize(
    ("fault", "then", "reason"),
    [
        (f"echo {pynvml.NVML_ERROR_GPU_IS_LOST} >all-0", "exit 1", "fallen off the bus"),
        ("touch remap-0", "sleep 600", "must be reset"),
    ],
    ids=["the job fails", "the job hangs"],
)
def test_a_card_that_fails_leaves_service_and_costs_no_retry(lab, machine, fault, then, reason):
    script = f"cd {machine.state}; [ $FETCH_ML_GPU_IDS = 1 ] || {{ {fault}; {then}; }}"
    first, second = lab.run(script, resources={"gpus": 1}, runtime="process").manifest().attempts
    assert (first.reason, reason in first.message, second.gpus[0].index) == ("node_lost", True, 1)
    assert "out of service" in lab.cli("status").stdout
    waiting = lab.submit("true", resources={"gpus": 2}, runtime="process")
    lab.waits_for(waiting, reason)
    machine.reset()
    lab.succeeded(waiting)


def test_the_check_for_real_hardware_passes_on_the_fake(machine, podman):
    command = [sys.executable, "-m", "pytest", "-m", "hardware", "tests/gpus/test_hardware.py"]
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("FETCH_ML_", "PYTEST"))}
    done = subprocess.run(
        [*machine.prefix, *command], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert (done.returncode, "7 passed" in done.stdout) == (0, True), done.stdout
    assert "NOT TESTED: 2 in test_hardware need a working docker" in done.stdout
