"""Tools that some tests need. Without one a test skips and says so; in CI it fails."""

import functools
import os
import shutil
import subprocess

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
