"""This machine as it would be with NVIDIA's driver, seen from a mount namespace of its own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests import needs
from tests.lab import write

_MOUNT = """
set -e
mount -t overlay -o lowerdir="$0/usr:/usr" overlay /usr
ldconfig -X -C "$0/ld.so.cache" && mount --bind "$0/ld.so.cache" /etc/ld.so.cache
mkdir -p /run/cdi && mount --bind "$0/cdi" /run/cdi
mount --bind "$0/driver" /proc/driver
mount -t tmpfs none "$0/dev" && cp -ax /dev/. "$0/dev"
for inner in pts shm; do mount --rbind /dev/$inner "$0/dev/$inner"; done
mount --rbind "$0/dev" /dev
for name in nvidia0 nvidia1 nvidiactl; do mknod -m 666 /dev/$name c 1 3; done
echo ready; read -r _
"""
_MODPROBE = """\
    #!/bin/sh
    [ "$*" = "-u -c=0" ] && [ ! -e {state}/no-modprobe ] && mknod -m 666 /dev/nvidia-uvm c 1 3
"""


def uuid_of(card):
    return f"GPU-{card:08}-0000-0000-0000-000000000000"


class GpuMachine:
    """It is as after a boot, with no /dev/nvidia-uvm. See fake_nvml.c for the files in `state`."""

    def __init__(self, folder):
        self.folder, self.state, self.cdi = folder, folder / "state", folder / "cdi"

    def __enter__(self):
        needs.need_root()
        needs.need(shutil.which("gcc"), "gcc, to build a fake driver")
        for name in ("state", "cdi", "driver", "dev", "usr/lib"):
            (self.folder / name).mkdir(parents=True)
        for source, name in (("fake_nvml.c", "libnvidia-ml.so.1"), ("fake_cuda.c", "libcuda.so.1")):
            flags = ["-shared", "-fPIC", f'-DSTATE="{self.state}"', f"-Wl,-soname,{name}"]
            target, source = self.folder / "usr/lib" / name, Path(__file__).with_name(source)
            subprocess.run(["gcc", *flags, "-o", target, source], check=True)
        write(self.folder, {"usr/bin/nvidia-modprobe": _MODPROBE.format(state=self.state)})
        (self.folder / "usr/bin/nvidia-modprobe").chmod(0o755)
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", _MOUNT, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"ready\n"
        enter = f'exec nsenter --target={self._holder.pid} --mount --wdns="$PWD" "$@"'
        self.prefix = ["sh", "-c", enter, "sh"]
        self.dev = Path(f"/proc/{self._holder.pid}/root/dev")
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def reset(self):
        for file in (*self.state.iterdir(), *self.cdi.iterdir()):
            file.unlink()
        (self.dev / "dxg").unlink(missing_ok=True)

    def evaluate(self, module, expression):
        """The value of an expression among the names of one of our modules, through JSON."""
        source = f"import json; from fetchml_ray.{module} import *\n"
        source += f"print(json.dumps({expression}, default=vars))"
        return json.loads(subprocess.check_output([*self.prefix, sys.executable, "-c", source]))
