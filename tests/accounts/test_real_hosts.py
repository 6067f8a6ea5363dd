"""A member on an encrypted cluster of two real hosts, where Ray listens beyond loopback."""

import json

import pytest

from tests import needs
from tests.lab import Lab, write

pytestmark = [pytest.mark.outage, pytest.mark.timeout(900)]

PRYING = """
import grpc, os, socket, ssl, sys, urllib.error, urllib.request
import mlflow
ray, driver = sys.argv[1:]
host, _, port = ray.rpartition(":")
socket.create_connection((host, int(port)), 5).close()
careless = ssl._create_unverified_context()
careless.set_alpn_protocols(["h2"])
try:
    with careless.wrap_socket(socket.create_connection((host, int(port)), 5)) as link:
        print("ray", "answers" if link.recv(1) else "hangs up")
except OSError:
    print("ray hangs up")
try:
    grpc.insecure_channel(ray).unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"", 5)
    print("ray answers")
except grpc.RpcError:
    print("ray refuses")
try:
    urllib.request.urlopen(driver + "/v1/jobs", context=ssl._create_unverified_context())
except urllib.error.HTTPError as error:
    print("driver", error.code)
mlflow.log_metric("logged", 1)
"""


def test_a_members_job_reaches_the_heads_ports_and_gets_in_nowhere(hosts, tmp_path):
    needs.need_podman()
    hosts.start()
    head, laptop = hosts.head, Lab(tmp_path / "laptop", {}, hosts.worker.prefix)
    token = {"FETCH_ML_TOKEN": head.cli("user", "add", "member1").stdout.strip()}
    status = json.loads(head.cli("status", "--json").stdout)
    laptop.cli("login", status["address"], variables=token)
    joining = laptop.cli("up", "--join", status["address"], variables=token, code=2)
    assert "refused the token" in joining.stderr
    assert json.loads(laptop.cli("status", "--json").stdout)["ray_address"] == ""

    project = write(tmp_path / "project", {"pry.py": PRYING})
    addresses = status["ray_address"], status["address"].partition("/sha256")[0]
    ran = laptop.cli("run", project, "--mlflow", "--", "python3", "pry.py", *addresses)
    said = [line for line in ran.stdout.splitlines() if line.startswith(("ray ", "driver "))]
    assert said == ["ray hangs up", "ray refuses", "driver 401"]
    (job,) = json.loads(laptop.cli("ls", "--json").stdout)
    assert (job["user"], job["metrics"]) == ("member1", {"logged": 1})
