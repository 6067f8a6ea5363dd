"""Batch scripts in real jobs. `make slurm` has many more, beside Slurm itself."""

import signal

import pytest

from tests.jobs.test_stop_signal import FILES, SAVED
from tests.lab import processes_of, until, write

ARRAY = """\
#!/bin/bash
#SBATCH -J fold --array=1-3:2%1 -n 2
#SBATCH -o logs/%x-%a.out --mail-type=END
srun -l sh -c 'echo $SLURM_ARRAY_TASK_ID.$SLURM_PROCID' | sort
"""
ACROSS = """\
#!/bin/bash
#SBATCH -N 2 --ntasks-per-node=2
export FIRST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)
srun -l sh -c 'echo $SLURM_NODEID $SLURM_LOCALID $FETCH_ML_NODE_RANK $FIRST' | sort
for _ in 1 2; do srun -N1 -n2 sh -c 'echo on $SLURMD_NODENAME; until [ -e "$TMPDIR/go" ]; do sleep 0.05; done' & done
wait
srun -K sh -c '[ $SLURM_PROCID = 3 ] && exit 5; exec sleep 600'
"""


def test_an_array_with_steps(lab, runtime, tmp_path):
    keys = "\n".join(f"{key}: {value}" for key, value in runtime.items())
    folder = write(tmp_path, {"job.sh": ARRAY, "fetchml.yaml": keys})
    said = lab.cli("sbatch", "job.sh", cwd=folder)
    assert "--mail-type is ignored" in said.stderr
    sweep = lab.client.get_sweep(said.stdout.strip())
    assert sweep.wait(120) == "succeeded"
    first, second = sweep.jobs()
    assert first.read("workspace/logs/fold-1.out") == b"0: 1.0\n1: 1.1\n"
    assert second.logs() == "0: 3.0\n1: 3.1\n"
    assert first.manifest().attempts[0].finished_at <= second.manifest().attempts[0].started_at


def test_a_cancelled_script_has_its_last_words_and_leaves_nothing(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = lab.client.sbatch(
        "--wrap", "trap 'echo saved; exit' TERM; srun sh -c 'echo up; sleep 600' & wait"
    )
    lab.printed(job, "up").cancel()
    assert job.wait(25).state == "cancelled"
    assert b"saved\n" in job.read(f"workspace/slurm-{job.id}.out")
    until(lambda: not processes_of(job.id))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["srun python3 save.py fork", "python3 save.py fork | cat"])
def test_a_batch_jobs_script_saves_and_its_log_says_so(lab, tmp_path, monkeypatch, command):
    monkeypatch.chdir(write(tmp_path, {"save.py": FILES["save.py"]}))
    job = lab.client.sbatch("--time=10", "--signal=USR1@60", "--wrap", f"{command}; echo went on")
    lab.printed(job, "ready").cancel()
    assert job.wait(25).state == "cancelled"
    assert job.logs().endswith(f"{SAVED}\n")


@pytest.mark.slow
def test_a_batch_job_that_handles_no_signal_stops_at_once(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = lab.client.sbatch("--time=10", "--signal=USR1@60", "--wrap", "echo up; sleep 600; :")
    lab.printed(job, "up").cancel()
    assert job.wait(10).state == "cancelled"


@pytest.mark.slow
def test_srun_starts_tasks_on_every_node(hosts, tmp_path):
    run = hosts.start(head_cpus=2).head.cli
    job = run("sbatch", "job.sh", cwd=write(tmp_path / "code", {"job.sh": ACROSS})).stdout.strip()

    def lines():
        return run("logs", job, "--rank=0").stdout.splitlines()

    until(
        lambda: len(lines()) == 8,
        what=lambda: (run("logs", job).stdout, hosts.show(job)["message"]),
    )
    assert lines()[:4] == [f"{at}: {at // 2} {at % 2} {at // 2} 192.0.2.1" for at in range(4)]
    assert sorted(lines()[4:]) == ["on 192.0.2.1"] * 2 + ["on 192.0.2.2"] * 2
    for rank in "01":
        run("exec", job, "--rank", rank, "--", "sh", "-c", 'touch "$TMPDIR/go"', code=None)
    run("wait", job, code=None)
    assert hosts.show(job)["exit_code"] == 128 + signal.SIGKILL
    assert "srun: error: 192.0.2.2: task 3: Exited with exit code 5" in lines()
