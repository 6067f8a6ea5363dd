"""`fetchml up` when Ray is slow to start, or fails to."""

import time
from contextlib import contextmanager, suppress
from itertools import pairwise

import psutil
import pytest

from fetchml_ray.cluster.embedded.start_log import failure_cause
from tests.lab import Lab, is_alive, until

RAYS_OWN_TIMEOUT_S = 30


def test_the_cause_is_quoted_and_not_the_lines_that_were_flushed_after_it():
    log = (
        b"Traceback (most recent call last):\n"
        b'  File "start.py", line 1, in <module>\n'
        b"RuntimeError: Version mismatch: The cluster was started with:\n"
        b"    Python: 3.11.7\n"
        b"This process on node 127.0.0.1 was started with:\n"
        b"    Python: 3.11.17\n"
        b"2026-01-01 00:00:00,000\tINFO scripts.py:1 -- Local node IP: 127.0.0.1\n"
    )
    cause = failure_cause(log)
    assert cause.startswith("RuntimeError: Version mismatch")
    assert cause.endswith("Python: 3.11.17")


def test_a_servers_fatal_error_comes_before_the_time_out_that_it_caused():
    log = (
        b"Traceback (most recent call last):\n  here\nException: timed out\n\n"
        b"[2026-01-01 00:00:00,000 C 12 12] (raylet) main.cc:1:  Check failed: no room\n"
    )
    assert failure_cause(log) == "(raylet) Check failed: no room"


def test_a_log_with_no_error_in_it_is_quoted_from_its_end():
    assert failure_cause(b"line\n" * 100 + b"\x1b[31mKilled\x1b[0m\n").endswith("line\nKilled")


def new_process(lab, program):
    """Returns one of Ray's processes as soon as it exists. A raylet registers within moments."""
    until(lab.home.ray_node.exists)
    while True:
        for process in lab.ray_processes():
            with suppress(psutil.Error):
                if any(word.endswith(program) for word in process.cmdline()[:3]):
                    return process


@contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@pytest.mark.slow
def test_a_start_that_stalls_for_longer_than_ray_allows_succeeds_with_progress(tmp_path):
    with Lab(tmp_path) as lab, lab.start("up") as up:
        with paused(new_process(lab, "/raylet")):
            shown = [time.monotonic()]
            while shown[-1] - shown[0] < RAYS_OWN_TIMEOUT_S + 10:
                line = up.stderr.readline()
                assert "starting" in line or "still waiting after" in line, line + up.stderr.read()
                shown.append(time.monotonic())
        _, errors = up.communicate()
        assert up.returncode == 0, errors
        assert max(later - earlier for earlier, later in pairwise(shown)) < 10
        lab.run("true", runtime="process")


@pytest.mark.slow
def test_a_slow_dashboard_agent_does_not_hold_up_the_start(tmp_path):
    with Lab(tmp_path) as lab, lab.start("up") as up:
        with paused(new_process(lab, "dashboard/agent.py")):
            _, errors = up.communicate()
        assert up.returncode == 0, errors


@pytest.mark.slow
def test_a_raylet_that_dies_ends_the_wait_and_the_error_names_the_log(tmp_path):
    with Lab(tmp_path) as lab, lab.start("up") as up:
        raylet = new_process(lab, "/raylet")
        raylet.suspend()
        others = lab.ray_processes()
        raylet.kill()
        _, errors = up.communicate()
        assert up.returncode == 2
        assert "the raylet exited while it was starting" in errors
        assert str(lab.home.path / "ray/start.log") in errors
        assert not any(map(is_alive, others))
