"""The sandbox's options, and the floor under them."""

import json
import os
from pathlib import Path

import pytest

from fetchml_ray import Refused
from fetchml_ray.system.units import MB
from tests import needs
from tests.lab import write

LOOK = """
    id -u; id -g; grep CapBnd /proc/self/status; ulimit -n; cat /proc/self/oom_score_adj
    df -m --output=size /dev/shm | tail -1; touch /probe && echo root-writable
    mkdir made 2>/dev/null || echo mkdir-denied
    cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null
    echo x > "$FETCH_ML_RESULTS_DIR/out"; touch "$XDG_CACHE_HOME/probe" "$HOME/probe" /tmp/probe
"""
NO_MKDIR = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}],
}


@pytest.mark.parametrize(
    "keys",
    [
        {"runtime": "podman"},
        pytest.param({"runtime": "docker", "image": needs.IMAGE}, marks=pytest.mark.slow),
    ],
    ids=["podman", "docker"],
)
def test_each_option_holds_inside(lab, tmp_path, keys):
    needs.need_root()
    needs.need_image()
    sandbox = {
        "capabilities": ["cap_dac_override"],
        "seccomp": "profile.json",
        "read_only": False,
        "uid": 0,
        "gid": 77,
    }
    sandbox |= {"open_files": 500, "processes": 99, "oom_score": 700, "shm_size": "96MB"}
    job = lab.run(
        LOOK, code=write(tmp_path, {"profile.json": json.dumps(NO_MKDIR)}), sandbox=sandbox, **keys
    )
    expected = "0 77 CapBnd: 0000000000000002 500 700 96 root-writable mkdir-denied 99"
    assert job.logs().split() == expected.split()
    assert not list(lab.home.node.glob("*/root/probe"))


def test_another_uid_can_write_and_its_files_come_back_to_us(lab, container):
    job = lab.run(
        'id -u; id -g; touch "$FETCH_ML_RESULTS_DIR/out" "$XDG_CACHE_HOME/x" /tmp/x',
        sandbox={"uid": 1234},
        **container,
    )
    assert job.logs().split() == ["1234", "1234"]
    assert Path(job.manifest().results_dir, "out").stat().st_uid == os.getuid()


def test_a_private_user_namespace_and_swap(lab, podman):
    needs.need_root()
    script = "touch made; head -1 /proc/self/uid_map; cd /sys/fs/cgroup; cat memory.swap.max memory/memory.memsw.limit_in_bytes 2>/dev/null; true"
    job = lab.run(
        script, sandbox={"user_namespace": "private", "swap": "64MB"}, resources={"memory": "128MB"}
    )
    inside, outside, _, swap = map(int, job.logs().split())
    assert inside == 0 < outside
    assert swap in (64 * MB, 192 * MB)
    assert lab.home.path.stat().st_mode & 0o077 == 0


def test_the_floor_tightens_the_unsaid_and_refuses_the_looser(lab, podman):
    lab.configure(
        sandbox={"network": "none", "open_files": 256, "capabilities": ["CHOWN"], "read_only": True}
    )
    job = lab.run("ulimit -n; ls /sys/class/net | grep -c tap; grep CapBnd /proc/self/status")
    assert job.logs().split() == ["256", "0", "CapBnd:", "0" * 16]
    for looser in (
        {"network": "private"},
        {"open_files": 257},
        {"capabilities": ["SYS_ADMIN"]},
        {"read_only": False},
    ):
        with pytest.raises(Refused, match="nothing looser"):
            lab.submit("true", sandbox=looser)
    with pytest.raises(Refused, match="require a sandbox"):
        lab.submit("true", runtime="process")
