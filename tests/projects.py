"""Small packages, repositories and servers for jobs to depend on."""

import base64
import io
import shutil
import site
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.lab import BIN, ROOT

BACKEND = """
import os, time, zipfile
def build_wheel(folder, *_, **__):
    while os.path.exists({gate!r}):
        open({gate!r} + f".{{os.getpid()}}", "w").close()
        time.sleep(0.05)
    with open(folder + "/slow-1-py3-none-any.whl", "wb") as file:
        file.write({wheel!r})
    return "slow-1-py3-none-any.whl"
"""
"""A build backend that waits for as long as its gate exists, and leaves its pid beside it."""


def wheel(name, version="1", source=""):
    data, info = io.BytesIO(), f"{name}-{version}.dist-info"
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(f"{name}.py", source or f"print('{name} {version}')")
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")
    return data.getvalue()


def slow_source(gate):
    """A source archive whose build the test controls."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        project = '[project]\nname = "slow"\nversion = "1"\n'
        system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        archive.writestr("slow-1/pyproject.toml", project + system)
        archive.writestr("slow-1/backend.py", BACKEND.format(gate=str(gate), wheel=wheel("slow")))
    return data.getvalue()


def git(folder, *arguments):
    settings = [
        "-c",
        "user.name=tests",
        "-c",
        "user.email=tests@localhost",
        "-c",
        "protocol.file.allow=always",
    ]
    return subprocess.check_output(["git", "-C", folder, *settings, *arguments], text=True).strip()


def commit(folder):
    for step in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Change"]):
        git(folder, *step)
    return git(folder, "rev-parse", "HEAD")


@contextmanager
def serving(folder, login=None):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if (
                not login
                or self.headers["Authorization"]
                == f"Basic {base64.b64encode(login.encode()).decode()}"
            ):
                return super().send_head()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="tests"')
            self.end_headers()
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def installed(folder, source):
    """A new environment with this package in it. Its dependencies are borrowed, to save minutes."""
    subprocess.run([BIN / "uv", "venv", "-q", "--python", sys.executable, folder], check=True)
    subprocess.run(
        [BIN / "uv", "pip", "install", "-q", "--no-deps", "--python", folder, source], check=True
    )
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    where = [folder / "bin/python", "-I", "-c", "import fetchml_ray; print(fetchml_ray.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(folder))
    return folder / "bin/fetchml"


def copy_of_package(copy):
    shutil.copytree(ROOT / "fetchml_ray", copy / "fetchml_ray")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy
