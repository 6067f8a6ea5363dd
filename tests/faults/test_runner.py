"""A real keeper and job, whose watchdog or container engine fails, or whose lease runs out."""

import signal
import socket
import threading
from contextlib import ExitStack

import pytest

from fetchml_ray import JobSpec
from fetchml_ray.agent.attempt.stage import stage_attempt
from fetchml_ray.agent.probe.machine import probe
from fetchml_ray.launch.plan import plan_launch
from fetchml_ray.model.settings import Hardware
from fetchml_ray.protocol.launch_request import LaunchRequest
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.runner import removal, supervision
from fetchml_ray.runner.forward import unix_connection
from fetchml_ray.runner.reaper import confirm_gone, stored_outcome
from fetchml_ray.runner.tunnels import open_tunnels
from fetchml_ray.runner.watchdog import Watchdog
from fetchml_ray.system.machine import boot_clock
from fetchml_ray.system.units import MB
from tests import needs
from tests.hosts import send
from tests.lab import GATE, command_of, containers_of, is_alive, processes_of, until


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    return probe(WorkFolder(tmp_path_factory.mktemp("work"), "home"), Hardware(), 0)


@pytest.fixture
def staged(facts, request):
    """Stages a job that waits at the gate, and returns its supervision, launch and folder."""
    watched = supervision.Supervision()

    def stage(runtime):
        job = f"{hash(request.node.name) % 16**12:012x}"
        wanted = LaunchRequest(job, 1, "", JobSpec(shell=GATE, cache=False), runtime, MB)
        stage_attempt(wanted, facts, facts.work.content, None)
        return job, watched, plan_launch(wanted, facts), facts.work.attempt(job, 1)

    yield stage
    watched.abandon()


def test_a_watchdog_that_raises_costs_the_job_nothing_and_is_reported(staged, monkeypatch):
    checks = []

    def check(_):
        checks.append(1)
        raise ZeroDivisionError("a bug")

    monkeypatch.setattr(Watchdog, "check", check)
    _, watched, launch, folder = staged("process")
    watched.start(launch, {})
    until(lambda: len(checks) > 1)
    (folder.tmp / "go").touch()
    outcome = watched.wait(60)
    assert (outcome.reason, outcome.exit_code) == (None, 0)
    assert "a bug" in outcome.watchdog_problem
    assert stored_outcome(folder) == outcome


def test_the_outcome_has_the_time_limit_that_stopped_the_job(staged):
    _, watched, launch, folder = staged("process")
    waits = f'trap "echo signalled" TERM; {GATE}'
    watched.start(launch._replace(argv=[*launch.argv[:-1], waits], timeout=600), {})
    until(lambda: folder.log.exists() and "waiting" in folder.log.read_text())
    watched.set_timeout(0.001)
    until(lambda: "signalled" in folder.log.read_text())
    watched.set_timeout(1200)
    (folder.tmp / "go").touch()
    outcome = watched.wait(60)
    assert (outcome.reason, outcome.timeout) == ("timeout", 0.001)


def test_a_supervision_that_fails_still_ends_its_job_with_an_outcome(staged, monkeypatch):
    monkeypatch.setattr(supervision, "Watchdog", None)
    job, watched, launch, folder = staged("process")
    watched.start(launch, {})
    assert "its supervisor failed" in watched.wait(60).cleanup_problem
    assert confirm_gone(folder).reason == "supervisor_lost"
    assert not processes_of(job)


@pytest.mark.slow
def test_a_removal_that_keeps_failing_does_not_count_as_done(staged, tmp_path):
    needs.need_podman()
    job, watched, launch, folder = staged("podman")
    (broken := tmp_path / "broken").touch()
    guard = f'[ ! -e {broken} ] || {{ echo device is busy >&2; exit 1; }}; exec "$@"'
    watched.start(launch._replace(remove=["sh", "-c", guard, "sh", *launch.remove]), {})
    until(lambda: folder.log.exists() and "waiting" in folder.log.read_text())
    (client,) = [each for each in processes_of(job) if command_of(each).startswith("podman ")]
    client.kill()
    assert watched.wait(60).cleanup_problem == "device is busy"
    assert confirm_gone(folder).cleanup_problem == "device is busy"
    broken.unlink()
    assert confirm_gone(folder).cleanup_problem is None
    assert not (containers_of(job) or processes_of(job))


def test_a_removal_that_hangs_is_given_up_and_named(monkeypatch):
    monkeypatch.setattr(removal, "_COMMAND_TIMEOUT_S", 0.05)
    monkeypatch.setattr(removal, "_TIMEOUT_S", 0.2)
    assert (
        removal.remove_container(["sleep", "600"], lambda: False) == "removing it took over 0.05 s"
    )


def test_a_launch_whose_lease_is_already_over_runs_nothing(staged):
    _, watched, launch, folder = staged("process")
    watched.start(launch._replace(lease_until=boot_clock() - 1), {})
    assert (watched.wait(60).reason, folder.log.read_text()) == ("node_lost", "")


@pytest.mark.slow
def test_a_job_gets_its_stop_signal_only_once_the_renewed_lease_is_over(staged):
    _, watched, launch, _ = staged("process")
    watched.start(launch._replace(lease_until=boot_clock() + 4), {})
    watched.extend_lease(end := boot_clock() + 6)
    watched.extend_lease(end - 5)
    outcome = watched.wait(60)
    assert (outcome.reason, outcome.exit_code, boot_clock() >= end) == ("node_lost", 143, True)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["process", "podman"])
def test_the_kernel_ends_a_job_that_is_frozen_with_its_keeper(staged, runtime, monkeypatch):
    if runtime == "podman":
        needs.need_podman()
    job, watched, launch, _ = staged(runtime)
    sent, real = [], watched._send
    monkeypatch.setattr(watched, "_send", lambda request: (real(request), sent.extend(request)))
    watched.start(launch._replace(lease_until=boot_clock() + 8, grace=0), {})
    until(lambda: "kill_targets" in sent)
    (keeper,) = [each for each in processes_of(job) if "runner.keeper" in command_of(each)]
    until(lambda: keeper.status() == "sleeping")
    frozen = processes_of(job)
    shell = next(each for each in frozen if command_of(each) == f"sh sh -c {GATE}")
    # The supervisor, which would clean up after the keeper, is as good as frozen too.
    woken = threading.Event()
    monkeypatch.setattr(supervision, "confirm_gone", lambda at: woken.wait() and confirm_gone(at))
    send(frozen, signal.SIGSTOP)
    try:
        until(lambda: not is_alive(shell), 30)
    finally:
        send(frozen, signal.SIGCONT)
        woken.set()
    assert watched.wait(60).detail == "its keeper was killed"


def test_a_keeper_that_gets_sigterm_passes_the_stop_signal_on(staged):
    job, watched, launch, folder = staged("process")
    watched.start(launch, {})
    until(folder.log.read_text)
    send(
        [each for each in processes_of(job) if "runner.keeper" in command_of(each)], signal.SIGTERM
    )
    outcome = watched.wait(60)
    assert (outcome.reason, outcome.exit_code) == ("preempted", 143)


def test_a_request_to_the_tracker_waits_for_a_head_that_is_away(staged, monkeypatch):
    _, _, launch, folder = staged("process")
    tries, real = [], socket.create_connection
    monkeypatch.setattr(
        socket, "create_connection", lambda *a, **k: tries.append(1) or real(*a, **k)
    )
    monkeypatch.chdir(folder.control)
    with ExitStack() as opened, socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        open_tunnels(launch._replace(relay=head.getsockname()), opened)
        opened.enter_context(unix_connection("relay")).sendall(b"a metric")
        until(lambda: len(tries) > 1)
        head.listen()
        assert opened.enter_context(head.accept()[0]).recv(99) == b"a metric"
