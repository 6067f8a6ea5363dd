"""A site's proxy, private CA and mirror reach builds and jobs, and no record (P14)."""

import base64
import ssl
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests import needs
from tests.lab import Lab, python, write
from tests.projects import wheel

PASSWORD = "of-the-proxy"
FETCH = "import urllib.request; print(urllib.request.urlopen({!r}).read().decode())"


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Proxy(Files):
    """Answers for every host from its own folder, to those who give its password."""

    def send_head(self):
        login = base64.b64encode(f"user:{PASSWORD}".encode()).decode()
        if self.headers["Proxy-Authorization"] != f"Basic {login}":
            return self.send_error(407)
        self.path = urlsplit(self.path).path
        return super().send_head()


@contextmanager
def running(handler, folder, certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def private_ca(folder):
    """Returns the CA's certificate, and a server's certificate and key."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for arguments in (
        "-subj /CN=tests -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem", (folder / "server.pem", folder / "server.key")


@pytest.mark.slow
def test_builds_and_jobs_use_the_sites_proxy_ca_and_mirror(tmp_path):
    needs.need_podman()
    mirror = write(
        tmp_path / "mirror", {"a/tiny/tiny-1-py3-none-any.whl": wheel("tiny"), "x": "by TLS"}
    )
    behind = write(tmp_path / "behind", {"far-1-py3-none-any.whl": wheel("far"), "x": "by proxy"})
    ca, certificate = private_ca(tmp_path)
    with running(Files, mirror, certificate) as secure, running(Proxy, behind) as proxy:
        write(tmp_path, {"pip.conf": f"[global]\nindex-url = https://127.0.0.1:{secure}/a"})
        variables = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "SSL_CERT_FILE": str(ca)}
        variables |= {
            "http_proxy": f"http://user:{PASSWORD}@127.0.0.1:{proxy}",
            "no_proxy": "127.0.0.1",
        }
        # Nothing listens there, so only the proxy can answer.
        far = "http://127.0.0.2:1"
        with Lab(tmp_path / "lab", variables, env={"OF_THE_SITE": "here"}) as lab:
            source = "import os, tiny, far; print(os.environ['OF_THE_SITE'])\n"
            source += "\n".join(
                FETCH.format(f"{at}/x") for at in (far, f"https://127.0.0.1:{secure}")
            )
            packages = ["tiny", f"far @ {far}/far-1-py3-none-any.whl"]
            job = lab.up().run(
                python(source), environment={"packages": packages}, sandbox={"network": "host"}
            )
            assert job.logs().splitlines() == ["tiny 1", "far 1", "here", "by proxy", "by TLS"]
            notices = lab.run("true").manifest().notices
            assert any("--network host" in each for each in notices)
            records = [
                *(lab.home.path / "runs").rglob("*"),
                *(lab.home.path / "content").rglob("*"),
            ]
            records += lab.home.path.glob("ledger.sqlite*")
            assert [p for p in records if p.is_file() and PASSWORD.encode() in p.read_bytes()] == []


@pytest.mark.slow
def test_a_sites_extra_index_hides_neither_the_jobs_index_nor_the_mirror(tmp_path):
    held = {"own": ["inhouse 1"], "extra": ["inhouse 2", "tiny 1"], "mirror": ["tiny 2"]}
    for index, packages in held.items():
        for name, version in map(str.split, packages):
            file = f"{index}/{name}/{name}-{version}-py3-none-any.whl"
            write(tmp_path / "site", {file: wheel(name, version)})
    with running(Files, tmp_path / "site") as port:
        at = f"http://127.0.0.1:{port}"
        variables = {"PIP_INDEX_URL": f"{at}/mirror", "PIP_EXTRA_INDEX_URL": f"{at}/extra"}
        environment = {"packages": ["inhouse", "tiny==2"], "indexes": [f"{at}/own"]}
        with Lab(tmp_path / "lab", variables) as lab:
            job = lab.up().run(python("import inhouse, tiny"), environment=environment)
            assert job.logs().splitlines() == ["inhouse 1", "tiny 2"]


@pytest.mark.parametrize(
    ("keys", "line", "threads"),
    [
        ({"resources": {"cpus": 2}}, "", "2"),
        ({"resources": {"cpus": 0.5}}, "", "1"),
        ({}, "", ""),
        ({"resources": {"cpus": 2}, "env": {"OMP_NUM_THREADS": "7"}}, "", "7"),
        ({"resources": {"cpus": 2}}, "; : torchrun train.py", ""),
    ],
)
def test_thread_pools_fit_the_jobs_cpus_unless_something_else_chooses(
    lab, podman, keys, line, threads
):
    assert lab.run(f"echo $OMP_NUM_THREADS{line}", **podman, **keys).logs().strip() == threads
