"""`become.py USER SCRATCH COMMAND...` runs a command as a user who may not reach this checkout.

In a private mount namespace it opens up the folders above the checkout and the interpreter, and
the tun device that rootless networking needs. The machine's own permissions stay as they are.
"""

import ctypes
import os
import pwd
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

CLONE_NEWNS = 0x20000

user, scratch, *command = sys.argv[1:]
assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
subprocess.run(["mount", "--make-rprivate", "/"], check=True)
own = Path(tempfile.mkdtemp(dir=scratch))
subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", own], check=True)
os.mknod(own / "tun", stat.S_IFCHR, os.makedev(10, 200))
(own / "tun").chmod(0o666)
subprocess.run(["mount", "--bind", own / "tun", "/dev/net/tun"], check=True)

for number, needed in enumerate(
    map(Path, (sys.base_prefix, sys.prefix, Path(__file__).parents[2]))
):
    closed = next(
        (p for p in reversed(needed.parents) if not p.stat().st_mode & stat.S_IXOTH), None
    )
    if closed:
        stand_in = own / str(number)
        (stand_in / needed.relative_to(closed)).mkdir(parents=True)
        subprocess.run(
            ["mount", "--rbind", needed, stand_in / needed.relative_to(closed)], check=True
        )
        subprocess.run(["mount", "--rbind", stand_in, closed], check=True)

account = pwd.getpwnam(user)
os.setgroups([])
os.setgid(account.pw_gid)
os.setuid(account.pw_uid)
os.execvp(command[0], command)
