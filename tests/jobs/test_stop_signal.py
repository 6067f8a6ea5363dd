"""A script that saves on the stop signal gets to save, whatever runs beside it."""

import json
import os
import zipfile

import pytest

from tests import needs
from tests.lab import processes_of, write

FILES = {
    # With a start method it has a pool, whose workers die of SIGTERM as a data loader's do.
    "save.py": """
        import multiprocessing, os, signal, sys, time
        def die_of_sigterm():
            signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        def train(work=lambda: None):
            signals = []
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: signals.append(1))
            work()
            print("ready")
            while not signals:
                time.sleep(0.01)
            for _ in range(int(os.environ.get("PARTS", 3))):
                time.sleep(0.05)
                work()
                print("saving")
            print(f"saved after {len(signals)} signal")
        if __name__ == "__main__" and sys.argv[1:]:
            from concurrent.futures import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1]), die_of_sigterm) as pool:
                train(lambda: pool.submit(os.getpid).result())
        elif __name__ == "__main__":
            train()
    """,
    "relay.py": """
        import subprocess
        for line in subprocess.Popen(["python3", "save.py"], stdout=subprocess.PIPE, text=True).stdout:
            print(line, end="")
    """,
    # Like `accelerate launch`, it copies its script's errors, and ends it on SIGTERM.
    "impatient.py": """
        import signal, subprocess
        script = subprocess.Popen(["python3", "save.py"], stderr=subprocess.PIPE)
        signal.signal(signal.SIGTERM, lambda *_: script.kill())
        print(script.stderr.read())
    """,
    # Like Lightning's rank 0, it starts another rank, and passes the signal on to it.
    "first_rank.py": """
        import os, signal, subprocess, time
        other = subprocess.Popen(["python3", "save.py"], env={**os.environ, "LOCAL_RANK": "1"})
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.05), other.terminate()))
        other.wait(600)
    """,
    # As multiprocessing's resource tracker does, it blocks the signal until it can ignore it.
    "tracker.py": """
        import signal, sys, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("blocked")
        while not signal.sigpending():
            time.sleep(0.01)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.stdin.read()
    """,
    "spawner.py": """
        import multiprocessing, save
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=save.train).start()
    """,
    "forker.py": """
        import os, signal, time, save
        signal.signal(signal.SIGTERM, lambda *_: print("went on in a copy"))
        if not (child := os.fork()):
            while True:
                time.sleep(0.01)
        save.train()
        os.kill(child, signal.SIGKILL)
    """,
    "with_server.py": """
        import subprocess, save
        server = subprocess.Popen(["python3", "server.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        def ask():
            server.stdin.write(b"?\\n"), server.stdin.flush()
            assert server.stdout.readline()
        save.train(ask)
    """,
    "server.py": """
        import signal, sys
        for number in (signal.SIGTERM, signal.SIGTRAP):
            signal.signal(number, lambda *_: sys.exit(2))
        for line in sys.stdin:
            print(line, end="")
    """,
    # Like torchrun, it signals each rank's whole group, and kills the others when one fails.
    "launcher.py": """
        import os, signal, subprocess, sys, time
        ranks = [
            subprocess.Popen(["sh", "-c", each], env={**os.environ, "RANK": "0"}, start_new_session=True)
            for each in sys.argv[1:]
        ]
        def end(*_):
            for rank in ranks:
                if rank.poll() is None:
                    os.killpg(rank.pid, signal.SIGKILL)
            sys.exit(1)
        signal.signal(signal.SIGTERM, end)
        while not any(rank.poll() for rank in ranks):
            time.sleep(0.1)
        end()
    """,
}
SAVED = "saved after 1 signal"


@pytest.mark.parametrize(
    "shell",
    [
        "python3 save.py fork",
        "python3 save.py spawn",
        "python3 save.py forkserver",
        "python3 save.py 2>&1 | tee log | (sleep 0.1; cat)",
        "bash -c 'exec > >(tee log); python3 save.py; echo went on'",
        "for seed in 1 2; do sh -c 'python3 save.py && echo went on'; echo went on; done",
        "bash -c 'trap \"kill 0\" EXIT; python3 save.py fork; echo went on'",
        "timeout 600 python3 save.py fork",
        "sleep 600 & python3 save.py",
        "python3 relay.py",
        "python3 first_rank.py",
        "python3 spawner.py",
        "python3 forker.py",
        "python3 with_server.py",
        "python3 launcher.py 'exec python3 save.py fork'",
        "python3 impatient.py; echo went on",
    ],
)
def test_a_script_saves_and_nothing_goes_on_after_it(start, shell):
    job = start(shell, FILES).printed("ready")
    assert job.stop().reason == "cancelled"
    assert SAVED in job.log()
    assert "went on" not in job.log()


def test_a_script_saves_on_sigint_though_every_python_catches_that(start):
    job = start("python3 save.py spawn | tee log", FILES, stop={"signal": "INT", "grace": 600})
    job.printed("ready").stop()
    assert SAVED in job.log()


def test_a_rank_that_exits_with_an_error_does_not_cut_another_rank_short(start):
    # Freeing memory takes the kernel a moment, as it does for any real rank.
    quick = "import os, save; weights = b'x' * 2**28; save.train(); os._exit(143)"
    ranks = "'PARTS=0 exec python3 quick.py' 'PARTS=10 exec python3 save.py'"
    job = start(f"python3 launcher.py {ranks}", FILES | {"quick.py": quick})
    job.printed("ready", 2).stop()
    assert job.log().count(SAVED) == 2


@pytest.mark.parametrize(
    "command", ["python3 save.py", "python3 save.py & wait", "sh -c 'python3 save.py; :' & wait"]
)
def test_a_shell_runs_its_trap_after_the_save(start, command):
    job = start(f"trap 'wait; echo copied; exit' TERM; {command}; echo went on", FILES)
    job.printed("ready").stop()
    assert job.log().index(SAVED) < job.log().index("copied")
    assert "went on" not in job.log()


def test_a_trap_does_not_wait_for_a_command_that_handles_no_signal(start):
    job = start("trap 'echo copied; exit' TERM; sh -c 'echo ready; sleep 600'")
    job.printed("ready").stop()
    assert "copied" in job.log()


def test_what_a_handler_leaves_in_the_background_gets_the_grace_too(start):
    job = start("trap '(sleep 0.3; echo uploaded) & exit' TERM; sh -c 'echo ready; sleep 600'")
    job.printed("ready").stop()
    assert "uploaded" in job.log()


def test_a_process_that_only_blocked_the_signal_for_a_while_is_not_waited_for(start):
    job = start("sleep 600 | python3 tracker.py", FILES).printed("blocked")
    assert job.stop().exit_code == 143


def test_a_script_that_restarts_its_children_is_stopped(start):
    restarts = """
        import subprocess
        while True:
            subprocess.run(["python3", "save.py"], timeout=600)
    """
    job = start("python3 restarts.py", FILES | {"restarts.py": restarts}).printed("ready")
    assert job.stop().exit_code == 143
    assert SAVED in job.log()


@pytest.mark.parametrize(
    "shell",
    [
        "sh -c 'echo ready; sleep 600' | tee log; echo went on",
        "setsid sleep 600 & echo ready; while :; do sleep 600 & sleep 0.01; done",
        "python3 pool.py",
    ],
)
def test_a_job_that_handles_no_signal_stops_at_once(start, shell):
    pool = """
        import multiprocessing, save, time
        pool = multiprocessing.get_context("fork").Pool(1, save.die_of_sigterm)
        pool.apply(print, ["ready"])
        time.sleep(600)
    """
    job = start(shell, FILES | {"pool.py": pool}).printed("ready")
    assert job.stop().exit_code == 143
    assert job.log() == "ready\n"


def test_the_end_of_the_grace_kills_paused_shells_and_records_what_was_open(start):
    slow = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: globals().update(file=open("model.pt", "w")))
        print("ready")
        time.sleep(600)
    """
    job = start("python3 slow.py | tee /dev/null; :", {"slow.py": slow}, stop={"grace": 1})
    job.printed("ready").stop()
    (asked_at, at_signal), (killed_at, at_kill) = json.loads(job.folder.interrupted.read_bytes())
    assert (job.folder.workspace / "model.pt").stat().st_ino in set(at_kill) - set(at_signal)
    assert asked_at < killed_at
    assert [
        each.name() for each in processes_of(job.id) if "FETCH_ML_JOB_ID" in each.environ()
    ] == []


@pytest.mark.slow
def test_a_script_saves_while_wandbs_server_still_runs(start):
    script = """
        import wandb, save
        with wandb.init(mode="offline") as run:
            save.train(lambda: run.log({"loss": 1}))
        print("finished")
    """
    job = start(
        "python3 logs.py", FILES | {"logs.py": script}, "podman", sandbox={"network": "none"}
    )
    job.printed("ready").stop(60)
    assert SAVED in job.log()
    assert job.log().endswith("finished\n")


def test_sigkill_as_the_stop_signal_ends_everything(start):
    job = start("python3 save.py | tee log", FILES, stop={"signal": "KILL", "grace": 600})
    assert job.printed("ready").stop().exit_code == 137


def test_a_script_with_workers_saves_in_a_pipe_under_each_runtime(lab, runtime, tmp_path):
    shell = "bash -c 'python3 save.py fork 2>&1 | tee log'; echo went on"
    job = lab.submit(shell, code=write(tmp_path, FILES), stop={"grace": 600}, **runtime)
    lab.printed(job, "ready").cancel()
    assert job.wait(60).state == "cancelled"
    assert job.logs().endswith(f"{SAVED}\n")
    assert job.read("workspace/log").decode() == job.logs()


TORCH = os.environ.get("FETCH_ML_TEST_TORCH")
TRAINING = """
    import os, signal, sys, time, torch, torch.distributed as dist
    def train(rank=0):
        signals = []
        if "HANDLES_NOTHING" not in os.environ:
            signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        if "RANK" in os.environ:
            dist.init_process_group("gloo")
            rank = dist.get_rank()
        batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2, multiprocessing_context=sys.argv[1]))
        next(batches), next(batches)
        print("ready")
        while not signals:
            time.sleep(0.05)
        if dist.is_initialized():
            dist.barrier(dist.new_group())  # A new group needs the launcher's store.
        for _ in range(0 if rank else int(os.environ.get("SECONDS_TO_SAVE", 1)) * 10):
            time.sleep(0.1), next(batches)
        torch.save(rank, f"{rank}.pt")
        print(f"saved after {len(signals)} signal")
        sys.exit(143)
    if __name__ == "__main__":
        torch.multiprocessing.spawn(train, nprocs=2) if sys.argv[2:] else train()
"""
LIGHTNING = """
    import time, lightning, torch
    from lightning.pytorch.callbacks import OnExceptionCheckpoint
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, points):
            print("ready"), time.sleep(0.1)
            return self.layer(points).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
    trainer = lightning.Trainer(devices=2, strategy="ddp", callbacks=OnExceptionCheckpoint("."))
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(10**4, 2), num_workers=2))
"""


@pytest.fixture(params=["process", "podman"])
def start_with_torch(start, request):
    needs.need(TORCH, "PyTorch", "make training")
    mounts = [{"source": TORCH, "at": "packages"}]
    return lambda shell: start(
        f'export PYTHONPATH="$PWD/packages" OMP_NUM_THREADS=1; {shell}',
        {"train.py": TRAINING, "with_lightning.py": LIGHTNING},
        request.param,
        mounts=mounts,
    )


TORCHRUN = "python3 -m torch.distributed.run --nproc-per-node 2"
ACCELERATE = "python3 -m accelerate.commands.launch"


@pytest.mark.training
@pytest.mark.parametrize(
    ("shell", "ranks"),
    [
        ("python3 train.py fork 2>&1 | tee log", 1),
        ("python3 train.py spawn", 1),
        ("python3 train.py forkserver", 1),
        ("python3 train.py fork on-two-ranks", 2),
        (f"SECONDS_TO_SAVE=35 {TORCHRUN} train.py fork | tee log", 2),
        (f"SECONDS_TO_SAVE=7 {ACCELERATE} train.py fork", 1),
        (f"{ACCELERATE} --multi_gpu --num_processes 2 train.py fork", 2),
    ],
    ids="fork spawn forkserver mp-spawn torchrun accelerate accelerate-elastic".split(),
)
def test_a_torch_script_with_a_data_loader_saves(start_with_torch, shell, ranks):
    job = start_with_torch(shell).printed("ready", ranks)
    job.stop(100)
    assert job.log().count(SAVED) == ranks, job.log()


@pytest.mark.training
def test_lightning_saves_with_ranks_of_its_own(start_with_torch):
    job = start_with_torch("python3 with_lightning.py 2>&1 | tee log").printed("ready", 4)
    job.stop(60)
    assert zipfile.is_zipfile(job.folder.workspace / "on_exception.ckpt"), job.log()


@pytest.mark.training
@pytest.mark.parametrize("launcher", ["python3", TORCHRUN], ids=["alone", "torchrun"])
def test_a_torch_script_that_handles_no_signal_stops_at_once(start_with_torch, launcher):
    job = start_with_torch(f"HANDLES_NOTHING=1 {launcher} train.py fork").printed("ready")
    assert job.stop(15).reason == "cancelled"
