"""Debian's Slurm on one node with 2 stand-in GPUs, in namespaces of its own."""

import os
import subprocess
from contextlib import contextmanager

import psutil

from tests.lab import until, write

_SETTINGS = """
ClusterName=lab
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
SlurmUser=root
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
JobCompType=jobcomp/filetxt
JobCompLoc={0}/ended
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost CPUs={1} RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES State=UP
"""
_START = """
set -e
mount -t overlay -o "lowerdir=$1/usr:/usr" none /usr
hostname localhost
ip link set lo up
ip address add 192.0.2.1/32 dev lo
/usr/sbin/slurmctld -D &
/usr/sbin/slurmd -D &
touch started
wait
"""


@contextmanager
def real_slurm(folder, cpus=4):
    """Yields a function that runs a shell command where Slurm's commands are."""
    gpus = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"
    (folder / "spool").mkdir()
    write(folder, {"slurm.conf": _SETTINGS.format(folder, cpus), "gres.conf": gpus})
    variables = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": str(folder / "slurm.conf")}
    apart = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    command = [*apart, "sh", "-c", _START, "sh", os.environ["FETCH_ML_TEST_SLURM"]]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=variables, stderr=log) as outer,
    ):
        try:
            until((folder / "started").exists, 20, (folder / "log").read_text)
            (first,) = psutil.Process(outer.pid).children()

            def shell(line, cwd=folder):
                inside = ["nsenter", f"--target={first.pid}", "--net", "--uts", "--pid", "--mount"]
                return subprocess.check_output(
                    [*inside, "env", "-C", cwd, "sh", "-c", line], env=variables, text=True
                ).strip()

            until(lambda: shell("sinfo -h -o %t") == "idle", 60, (folder / "log").read_text)
            yield shell
        finally:
            outer.kill()
