"""A real Docker engine and registry, in a network namespace that leads nowhere."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

import docker

from tests.lab import until, write

TOOLS = Path(os.environ.get("FETCH_ML_TEST_DOCKER", "/var/tmp/fetchml-docker"))
OPEN, LOCKED = "127.0.0.1:5000", "127.0.0.1:5001"
"""Two doors to one registry. The first also stands in for docker.io."""
LOGIN = "student:letmein"
_HASHED = "student:$2b$04$fnqyePkRDyOKvPuy0cRXbuEn2.WNBQMJF.5krF2SYts2Aeqe.C5we"
_REGISTRY = """
    version: 0.1
    storage: {{filesystem: {{rootdirectory: {folder}/registry}}}}
    http: {{addr: "{address}"}}
    {auth}
"""
_FOR_PODMAN = f"""
    [[registry]]
    prefix = "docker.io"
    location = "{OPEN}"
    insecure = true
    [[registry]]
    location = "127.0.0.1"
    insecure = true
"""


class Site:
    def __init__(self, prefix):
        self.prefix, self._stack = prefix, ExitStack()

    def __enter__(self):
        with self._stack as stack:
            # A socket's path has room for about 100 characters.
            self.folder = folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
            )
            self.address = f"unix://{folder}/docker.sock"
            write(folder, {"users": _HASHED, "daemon.json": "{}", "registries.conf": _FOR_PODMAN})
            locked = f"auth: {{htpasswd: {{realm: lab, path: {folder}/users}}}}"
            for address, auth in ((OPEN, ""), (LOCKED, locked)):
                write(
                    folder, {address: _REGISTRY.format(folder=folder, address=address, auth=auth)}
                )
                self._start("listening on", "docker-registry", "serve", folder / address)
            mounts = folder / "exec/netns/default", folder / "data"
            stack.callback(subprocess.run, ["umount", *mounts], capture_output=True)
            self._start(
                "API listen on",
                "dockerd",
                f"--host={self.address}",
                f"--config-file={folder}/daemon.json",
                *(f"--{name}-root={folder}/{name}" for name in ("data", "exec")),
                f"--pidfile={folder}/pid",
                f"--registry-mirror=http://{OPEN}",
                "--iptables=false",
            )
            self.docker = docker.DockerClient(self.address)
            stack.callback(self.docker.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, ready, *command):
        log = self.folder / f"{os.urandom(4).hex()}.log"
        path = f"{TOOLS}/usr/bin:{TOOLS}/usr/sbin:{os.environ['PATH']}"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self.prefix, *command], env={"PATH": path}, stdout=output, stderr=output
            )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        until(lambda: ready in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()

    def logins(self):
        auth = base64.b64encode(LOGIN.encode()).decode()
        return json.dumps({"auths": {LOCKED: {"auth": auth}}})

    def publish(self, name, text):
        """Pushes an image whose /version has this text, and keeps no copy. Returns its digest."""
        repository, archive = f"{OPEN}/{name}", io.BytesIO()
        programs = {f"/bin/{each}": shutil.which(each) for each in ("sh", "cat", "sleep")}
        linked = subprocess.check_output(["ldd", *programs.values()], text=True)
        libraries = {path: path for path in re.findall(r"(/\S+) \(", linked)}
        write(self.folder, {"version": text, "unlike-any-other": os.urandom(16)})
        own = {f"/{each}": self.folder / each for each in ("version", "unlike-any-other")}
        with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
            for at, source in (programs | libraries | own).items():
                tar.add(source, at)
        self.docker.api.import_image_from_data(archive.getvalue(), repository, "latest")
        said = self.docker.api.push(repository, "latest")
        self.docker.images.remove(repository)
        return re.search(r"digest: (sha256:\w+)", said)[1]

    def damage(self, digest):
        """Changes the end of the image's layer, so that a pull fails after it has begun."""
        layer = self._blob(json.loads(self._blob(digest).read_bytes())["layers"][0]["digest"])
        layer.write_bytes(layer.read_bytes()[:-1000] + bytes(1000))

    def _blob(self, digest):
        name = digest.removeprefix("sha256:")
        return self.folder / f"registry/docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"
