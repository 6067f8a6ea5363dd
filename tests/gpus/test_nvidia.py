"""NVIDIA GPUs, with real Ray and real NVML bindings over a fake driver library."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from fetchml_ray.runner import nvidia
from tests import needs
from tests.lab import GATE, Lab, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faked(tmp_path_factory):
    needs.need(shutil.which("gcc"), "gcc, to build a fake driver library")
    folder = tmp_path_factory.mktemp("nvidia")
    (folder / "use").mkdir()
    source = Path(__file__).with_name("fake_nvml.c")
    build = [
        "gcc",
        "-shared",
        "-fPIC",
        f'-DSTATE="{folder}/use"',
        "-o",
        folder / "libnvidia-ml.so.1",
        source,
    ]
    subprocess.run(build, check=True)
    with Lab(folder, {"LD_LIBRARY_PATH": str(folder)}) as lab:
        yield lab.up("--cpus", 4)


@pytest.fixture
def lab(faked):
    yield faked
    faked.clear()


def test_a_job_sees_its_own_gpu_and_another_sees_none(lab):
    assert "NVML" in lab.cli("status").stdout
    show = 'echo "[$CUDA_VISIBLE_DEVICES]"'
    job = lab.run(show, resources={"gpus": 1, "gpu_type": "Fake1"}, runtime="process")
    (gpu,) = job.manifest().attempts[0].gpus
    assert (job.logs(), gpu.index, gpu.uuid, gpu.found_by) == (
        "[GPU-fake-1]\n",
        1,
        "GPU-fake-1",
        "NVML",
    )
    assert lab.run(show, runtime="process").logs() == "[]\n"


def test_the_device_node_goes_by_the_minor_number(lab, podman):
    said = lab.cli("run", "--dry-run", "--gpus", 1, "--gpu-type", "fake1", "--", "true").stdout
    assert "--device=/dev/nvidia0" in said
    assert "/dev/nvidia1" not in said
    assert "CUDA_VISIBLE_DEVICES=0" in said


def test_no_job_starts_on_a_gpu_that_an_outsider_fills(lab):
    outsider = lab.folder / f"use/0-{os.getpid()}-15000"
    outsider.touch()
    first = lab.hold(resources={"gpus": 1}, runtime="process")
    assert first.manifest().attempts[0].gpus[0].index == 1
    second = lab.submit("true", resources={"gpus": 1}, runtime="process")
    lab.waits_for(second, "a process outside fetchml is using GPU 0")
    outsider.unlink()
    assert lab.succeeded(second).manifest().attempts[0].gpus[0].index == 0


def test_a_job_over_its_gpu_memory_is_stopped_and_its_neighbour_is_not(lab):
    keys = {"resources": {"gpu_memory": "4GB", "gpu_type": "fake0"}, "runtime": "process"}
    modest = lab.printed(lab.submit(f"touch {lab.folder}/use/0-$$-4000; {GATE}", **keys), "waiting")
    greedy = lab.submit(f"touch {lab.folder}/use/0-$$-5000; {GATE}", **keys).wait(60)
    assert (greedy.reason, greedy.attempts[0].gpus[0].share) == ("out_of_memory", 0.25)
    assert "gpu_memory is 4 GB" in greedy.message
    until(lambda: not lab.client.status()["nodes"][0]["gpus"][0]["occupied"])
    until(lambda: modest.manifest().usage)
    peaks = lab.succeeded(lab.release(modest)).manifest().usage
    assert (peaks["gpu_memory"], peaks["gpu_percent"]) == (4000 * 2**20, 75)


@pytest.mark.skipif(not nvidia.detect(), reason="a real NVIDIA GPU")
def test_on_real_hardware_cuda_sees_exactly_the_granted_gpu(tmp_path):
    count = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if not cuda.cuInit(0):
    cuda.cuDeviceGetCount(ctypes.byref(count))
    cuda.cuDeviceGetUuid(raw, 0)
print(count.value, f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
    with Lab(tmp_path).up() as lab:
        job = lab.run(["python3", "-c", count], resources={"gpus": 1})
        assert job.logs().split() == ["1", job.manifest().attempts[0].gpus[0].uuid]
        assert lab.run(["python3", "-c", count]).logs().split()[0] == "0"
