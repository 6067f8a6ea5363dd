"""Boots a virtual machine with cgroup v2, and runs the tests of enforcement there in four ways.

Then it starts a whole cluster there, and runs one job.
"""

import argparse
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

from tests.lab import ROOT, until
from tests.vm.disk import USER, make_disk

FOLDER = Path("/var/tmp/fetchml-vm")
SHARES = {"checkout": ROOT, "packages": sysconfig.get_path("purelib")}
PYTEST = "/opt/venv/bin/python -m pytest -q -p no:cacheprovider -p pytest_timeout --timeout=900 --noconftest"
SERVICE = "systemd-run --quiet --wait --pipe"
WAYS = {
    "root-service": ("root", f"{SERVICE} -p Delegate=yes", "cpu memory pids"),
    "root-session": ("root", "", "cpu memory pids"),
    "rootless-service": ("root", f"{SERVICE} --uid={USER}", ""),
    "rootless-session": (USER, "", "cpu memory pids"),
}
"""Who logs in, what starts the tests, and the limits that a cgroup must be found to enforce."""
PREPARE = """
for share in checkout packages; do
    mkdir -p /opt/$share && mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 $share /opt/$share
done
printf '/opt/checkout\\n/opt/packages\\n' >/opt/venv/lib/python3.11/site-packages/shared.pth
install -d -m 750 -g staff /srv/staff && echo shared >/srv/staff/file
"""


@contextmanager
def booted():
    """Yields a function that runs a command there. The machine reaches nothing, and keeps nothing."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    qemu = [
        *"qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4096 -snapshot".split(),
        *f"-display none -serial file:{FOLDER}/console -kernel {FOLDER}/kernel".split(),
        *f"-initrd {FOLDER}/initrd -drive file={FOLDER}/disk,format=raw,if=virtio".split(),
        *("-append", "root=/dev/vda rw console=ttyS0"),
        *("-nic", f"user,model=virtio,restrict=on,hostfwd=tcp:127.0.0.1:{port}-10.0.2.15:22"),
    ]
    for tag, path in SHARES.items():
        qemu += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none,readonly=on"]
    options = (
        "StrictHostKeyChecking=no UserKnownHostsFile=/dev/null LogLevel=QUIET ConnectTimeout=5"
    )
    ssh = ["ssh", "-n", "-F/dev/null", f"-p{port}", f"-i{FOLDER}/key"]
    ssh += [f"-o{option}" for option in options.split()]

    def run(user, command):
        return subprocess.run([*ssh, f"{user}@127.0.0.1", command]).returncode

    with subprocess.Popen(qemu) as machine:
        try:
            until(lambda: machine.poll() is not None or run("root", "true") == 0, 600)
            if machine.poll() is not None or run("root", f"set -e; {PREPARE}"):
                sys.exit(f"the machine did not come up; see {FOLDER}/console")
            yield run
        finally:
            machine.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=[*WAYS, "cluster"], action="append")
    asked, for_pytest = parser.parse_known_args()
    if not all(map(shutil.which, ("qemu-system-x86_64", "mmdebstrap", "ssh", "mke2fs"))):
        sys.exit("first run: apt install qemu-system-x86 mmdebstrap openssh-client e2fsprogs")
    if sys.version_info[:2] != (3, 11):
        sys.exit("the machine borrows this Python's packages, and has Python 3.11")
    make_disk(FOLDER)
    failed = []
    with booted() as run:
        for way in asked.way or [*WAYS, "cluster"]:
            print(f"== {way}", flush=True)
            if way == "cluster":
                failed += [way] * bool(run(USER, "sh /opt/checkout/tests/vm/one_job.sh"))
                continue
            user, starter, controllers = WAYS[way]
            variables = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 FETCH_ML_TEST_REQUIRE_ALL=1"
            variables += f" FETCH_ML_TEST_CONTROLLERS='{controllers}' FETCH_ML_TEST_GROUP_FILE=/srv/staff/file"
            tests = "/opt/checkout/tests/engines/test_enforcement.py"
            command = f"{starter} env {variables} {PYTEST} {tests} {shlex.join(for_pytest)}"
            failed += [way] * bool(run(user, command))
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
