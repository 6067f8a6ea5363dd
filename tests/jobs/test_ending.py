"""Nothing outlives its job, and the record says how it really ended."""

import random
import time

import psutil
import pytest

from tests.lab import GATE, containers_of, is_alive, processes_of, python, until

DAEMON = """
    import os, signal, time
    if not os.fork():
        os.setsid()
        if not os.fork():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("detached", flush=True)
            time.sleep(600)
        os._exit(0)
    while not os.path.exists(os.environ["TMPDIR"] + "/go"):
        time.sleep(0.05)
"""


def assert_gone(job):
    assert not processes_of(job.id)
    assert not containers_of(job.id)


@pytest.mark.parametrize("ending", ["cancel", "exit"])
def test_a_detached_child_that_ignores_sigterm_ends_with_its_job(lab, runtime, ending):
    job = lab.printed(lab.submit(python(DAEMON), **runtime), "detached")
    assert len(processes_of(job.id)) >= 3
    job.cancel() if ending == "cancel" else lab.release(job)
    assert job.wait(60).state == ("cancelled" if ending == "cancel" else "succeeded")
    assert_gone(job)


@pytest.mark.parametrize("victim", ["supervisor", "keeper"])
def test_the_job_dies_with_its_supervisor_or_keeper(lab, runtime, victim):
    lab.configure(max_losses=1)
    job = lab.printed(lab.submit(python(DAEMON), **runtime), "detached")
    inside = [p for p in processes_of(job.id) if "FETCH_ML_JOB_ID" in p.environ()]
    assert len(inside) >= 3
    getattr(lab, f"kill_{victim}")(job)
    until(lambda: not any(map(is_alive, inside)), 2)
    manifest = job.wait(60)
    assert (manifest.state, manifest.reason) == ("failed", "supervisor_lost")
    assert_gone(job)


def test_the_job_dies_with_its_keeper_though_its_supervisor_hangs(lab, runtime):
    job = lab.printed(lab.submit(python(DAEMON), **runtime), "detached")
    supervisor = psutil.Process(job.manifest().attempts[0].supervisor_pid)
    supervisor.suspend()
    try:
        lab.kill_keeper(job)
        until(lambda: not processes_of(job.id), 10)
    finally:
        supervisor.resume()


def test_a_slot_is_free_only_once_its_last_job_is_gone(lab, podman):
    lab.configure(max_losses=1)
    beat = python("import time\nwhile True: print(time.time()); time.sleep(0.01)")
    first = lab.printed(lab.submit(beat, resources={"gpus": 2}, **podman), ".")
    second = lab.submit(["date", "+%s.%N"], resources={"gpus": 2}, **podman)
    lab.waits_for(second, "2 GPUs")
    lab.kill_supervisor(first)
    assert float(lab.succeeded(second).logs()) > float(first.logs().split()[-1])
    assert_gone(first)


@pytest.mark.slow
def test_cancelling_at_any_moment_of_the_start_leaves_nothing(lab, podman):
    chance, jobs = random.Random(3), []
    for number in range(20):
        job = lab.submit("sleep 600", **podman)
        if number % 2:
            until(lambda job=job: job.state == "running")
        time.sleep(chance.uniform(0, 0.3 if number % 2 else 1))  # The moment is what is tested.
        job.cancel()
        jobs.append(job)
    for job in jobs:
        assert job.wait(60).state == "cancelled"
        assert_gone(job)


def test_a_handler_under_a_shell_gets_its_grace_period(lab, runtime):
    saver = """
import os, signal, sys, time
def save(*_):
    with open(os.environ["FETCH_ML_RESULTS_DIR"] + "/checkpoint", "w") as file:
        for part in range(5):
            print(part, file=file, flush=True)
            time.sleep(0.4)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("training")
time.sleep(600)
"""
    job = lab.submit(
        "sh -c 'python3 -c \"$SAVER\"; true'; true",
        env={"SAVER": saver},
        stop={"grace": 10},
        **runtime,
    )
    lab.printed(job, "training").cancel()
    manifest = job.wait(60)
    assert (manifest.state, manifest.reason) == ("cancelled", "cancelled")
    assert job.read("results/checkpoint").split() == [b"0", b"1", b"2", b"3", b"4"]


def test_a_cancelled_job_that_exits_0_is_cancelled(lab, podman):
    job = lab.submit(f"trap 'exit 0' INT; {GATE}", stop={"signal": "INT"}, **podman)
    lab.printed(job, "waiting").cancel()
    manifest = job.wait(60)
    assert (manifest.state, manifest.reason, manifest.exit_code) == ("cancelled", "cancelled", 0)


def test_a_jobs_own_exit_code_is_never_taken_for_podmans(lab, podman):
    jobs = {
        code: lab.submit(f"echo last words; exit {code}", **podman) for code in (2, 125, 127, 137)
    }
    for code, job in jobs.items():
        manifest = job.wait(60)
        assert (manifest.state, manifest.reason, manifest.exit_code) == (
            "failed",
            "exit_code",
            code,
        )
        assert "last words" in manifest.message


def test_running_out_of_memory_is_named(lab, runtime):
    hog = python("import time\nheld = b'x' * 2**29\ntime.sleep(60)")
    manifest = lab.submit(hog, resources={"memory": "128MB"}, **runtime).wait(60)
    assert (manifest.state, manifest.reason) == ("failed", "out_of_memory")
    assert "128 MB" in manifest.message


def test_each_attempt_has_its_own_timeout(lab):
    manifest = lab.submit("sleep 600", timeout=0.3, retries=1).wait(60)
    assert manifest.state == "failed"
    assert [attempt.reason for attempt in manifest.attempts] == ["timeout", "timeout"]


def test_a_missing_command_is_named(lab, runtime):
    manifest = lab.submit(["no-such-program"], **runtime).wait(60)
    assert (manifest.reason, manifest.exit_code) == ("start_failed", None)
    assert "'no-such-program' was not found" in manifest.message
