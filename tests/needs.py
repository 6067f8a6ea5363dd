"""Tools that some tests need. Without one a test skips and says so; in CI it fails."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

IMAGE = "localhost/fetchml-test:latest"


def need(present, what, how=".ci/run"):
    if present:
        return
    if os.environ.get("FETCH_ML_TEST_REQUIRE_ALL"):
        pytest.fail(f"this run must skip nothing, and it lacks {what}")
    pytest.skip(f"{what} (enable with `{how}`)")


@functools.cache
def _podman_says_yes(*arguments):
    found = shutil.which("podman")
    return bool(found) and not subprocess.run([found, *arguments], capture_output=True).returncode


def need_podman():
    need(_podman_says_yes("info"), "a working podman", "apt install podman")


def need_image():
    need_podman()
    need(_podman_says_yes("image", "exists", IMAGE), f"the image {IMAGE}", "make test-image")


def need_root():
    need(os.getuid() == 0, "root, to make namespaces", "sudo make test")


@functools.cache
def _second_python():
    find = [Path(sys.executable).with_name("uv"), "python", "find", "--system", "--no-project"]
    others = [f"3.{minor}" for minor in range(14, 10, -1) if minor != sys.version_info.minor]
    return next(
        (
            v
            for v in others
            if not subprocess.run([*find, v], capture_output=True, cwd="/").returncode
        ),
        None,
    )


def second_python():
    """The version of an installed Python that is not the tests' own."""
    need(_second_python(), "a second version of Python")
    return _second_python()
