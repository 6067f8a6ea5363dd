"""Tools that some tests need. Without one a test skips and says so; in CI it fails."""

import functools
import os
import shutil
import subprocess

import pytest

IMAGE = "localhost/fetchml-test:latest"


def need(present, what):
    if present:
        return
    if os.environ.get("FETCH_ML_TEST_REQUIRE_ALL"):
        pytest.fail(f"this run must skip nothing, and it lacks {what}")
    pytest.skip(f"NOT TESTED: this needs {what}; .ci/run shows how to set that up")


@functools.cache
def _podman_says_yes(*arguments):
    found = shutil.which("podman")
    return bool(found) and not subprocess.run([found, *arguments], capture_output=True).returncode


def need_podman():
    need(_podman_says_yes("info"), "a working podman")


def need_image():
    need(_podman_says_yes("image", "exists", IMAGE), f"podman and the image {IMAGE}")


def need_root():
    need(os.getuid() == 0, "root, to make namespaces")
