"""Ray's own autoscaler, with the node types of cluster.yaml on its fake multi-node provider."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from fetchml_ray.cluster.loopback import private_home
from fetchml_ray.system.files import locked
from tests.lab import BIN, GATE, ROOT, python, until, write
from tests.outages.test_real_hosts import SAVING, has_printed

pytestmark = [pytest.mark.outage, pytest.mark.timeout(900)]

HEAD_ID = "f" * 51 + "00000"


@pytest.fixture(autouse=True)
def one_at_a_time(tmp_path_factory):
    """Ray looks through all of the machine's processes for a head with its address, and then refuses."""
    with locked(tmp_path_factory.getbasetemp().parent / "autoscaler.lock"):
        yield


def start_ray(hosts, version):
    """In a network namespace that leads nowhere. The provider fixes the head's id, type and port."""
    shipped, head = YAML(typ="safe").load(ROOT / "cluster.yaml"), hosts.head
    gpu = shipped["available_node_types"]["gpu"]["resources"] | {"object_store_memory": 80 * 2**20}
    config = {
        "cluster_name": "test",
        "max_workers": 3,
        "idle_timeout_minutes": 0.1,
        "provider": {
            # By its own name the provider needs a file that Ray's wheel lacks.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": HEAD_ID,
            "gcs_address": "192.0.2.1:6379",
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": gpu, "node_config": {}, "min_workers": 0, "max_workers": 3},
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "upscaling_speed": 1.0,
        **{key: [] for key in shipped if key.endswith("_commands")},
        "initialization_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
    }
    write(head.folder, {"ray-token": "token-of-the-test", "cluster.json": json.dumps(config)})
    head.variables |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_memory_monitor_refresh_ms": "0",
    }
    variables = {
        **private_home(head.folder / "ray-home"),
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": str(version - 1),
        # `ray up` sets both. Without the type, version 2 fails whenever the head registers first.
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_NODE_TYPE_NAME": config["head_node_type"],
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    flags = ["--head", "--num-cpus=0", "--node-ip-address=192.0.2.1", "--include-dashboard=false"]
    flags += [f"--autoscaling-config={head.folder}/cluster.json", "--object-store-memory=90000000"]
    head.cli("start", *flags, "--disable-usage-stats", program=BIN / "ray", variables=variables)
    head.variables["RAY_ADDRESS"] = "192.0.2.1:6379"
    head.up()


def workers(hosts):
    return [node for node in hosts.nodes() if not node["head"]]


@pytest.mark.parametrize("version", [1, 2])
def test_nodes_come_for_the_queue_and_go_only_when_nothing_is_left_on_them(hosts, version):
    start_ray(hosts, version)
    head = hosts.head
    misfit = head.cli("submit", "--gpus", 2, "--", "true", code=2).stderr
    assert "gpu has 1 GPU and 8 CPUs" in misfit
    jobs = [hosts.submit(["sh", "-c", f"{GATE}; echo x > model"], "--gpus", 1) for _ in range(4)]

    def release(job):
        (go,) = until(lambda: [*head.home.node.glob(f"*/attempts/{job}.1/launch.json")], 300)
        (go.parent / "tmp/go").touch()

    until(
        lambda: [node["running"] for node in workers(hosts)] == [1, 1, 1],
        300,
        lambda: hosts.nodes(),
    )
    assert hosts.show(jobs[3])["state"] == "queued"
    running, owing, *others = jobs
    unwritable = head.home.runs / owing / "workspace"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "none", unwritable], check=True)
    try:
        release(others[0])
        has_printed(hosts, others[1])
        for job in (owing, others[1]):
            release(job)
            head.cli("wait", job)
        needed = {hosts.show(job)["attempts"][0]["node"] for job in (running, owing)}
        until(lambda: {node["name"] for node in workers(hosts)} == needed, 300, hosts.nodes)
        # The owing node was idle first, so it would have gone first.
        assert hosts.show(owing)["results"]["owed"]
    finally:
        subprocess.run(["umount", unwritable], check=True)
    release(running)
    until(lambda: not workers(hosts), 400, lambda: hosts.nodes())
    head.cli("verify", owing)
    assert [len(hosts.attempts(job)) for job in jobs] == [1] * 4


def test_a_node_that_ray_drains_stops_and_syncs_its_job_first(hosts):
    start_ray(hosts, 2)
    head, job = hosts.head, hosts.submit(python(SAVING), "--gpus", 1)
    until(lambda: hosts.show(job)["state"] == "running", 240)
    has_printed(hosts, job)
    drain = ["--node-id", hosts.show(job)["attempts"][0]["node_id"], "--reason-message", "a test"]
    head.cli("drain-node", *drain, "--reason", "DRAIN_NODE_REASON_PREEMPTION", program=BIN / "ray")
    head.cli("wait", job)
    first, second = hosts.show(job)["attempts"]
    assert (first["reason"], first["node_id"] != second["node_id"]) == ("preempted", True)
    assert head.cli("logs", job).stdout == "waiting\nresumed at the signal\n"
