"""Run as a job: tries each thing that the sandbox should allow or forbid, and reports as JSON."""

import getpass
import json
import os
import resource
import socket
import sys
from multiprocessing import shared_memory
from pathlib import Path


def works(action):
    try:
        action()
    except OSError:
        return False
    return True


def cgroup(*names):
    files = [Path("/sys/fs/cgroup", name) for name in names]
    return next((file.read_text().split()[0] for file in files if file.exists()), None)


def fill_shared_memory():
    block = shared_memory.SharedMemory(create=True, size=2**28)
    for at in range(0, block.size, 4096):
        block.buf[at] = 1
    block.close()
    block.unlink()


host_file, host_port = sys.argv[1], int(sys.argv[2])
status = dict(line.split(":\t", 1) for line in Path("/proc/self/status").read_text().splitlines())
mounts = {
    line.split()[1]: line.split()[2:4] for line in Path("/proc/mounts").read_text().splitlines()
}
report = {
    "capabilities": int(status["CapEff"], 16) | int(status["CapBnd"], 16),
    "no_new_privileges": status["NoNewPrivs"] == "1",
    "can_chown": works(lambda: os.chown(".", 12, 12)),
    "writable": [
        d for d in ("/", "/etc", "/usr", sys.prefix, "/tmp") if works(Path(d, "probe").touch)
    ],
    "root_mount": mounts["/"][1][:2],
    "home_writable": works((Path.home() / "probe").touch),
    "user": getpass.getuser(),
    "processes": len(list(Path("/proc").glob("[0-9]*"))),
    "pid": os.getpid(),
    "sees_host_file": works(lambda: Path(host_file).stat()),
    "reaches_host": [
        ip
        for ip in ("127.0.0.1", "10.0.2.2")
        if works(lambda ip=ip: socket.create_connection((ip, host_port), 2).close())
    ]
    if host_port
    else [],
    "interfaces": sorted(name for _, name in socket.if_nameindex() if name in ("lo", "tap0")),
    "shared_memory": works(fill_shared_memory),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    "process_limit": resource.getrlimit(resource.RLIMIT_NPROC)[1],
    "niceness": os.nice(0),
    "cores": len(os.sched_getaffinity(0)),
    "cpu_quota": cgroup("cpu.max", "cpu/cpu.cfs_quota_us"),
    "memory_limit": cgroup("memory.max", "memory/memory.limit_in_bytes"),
    "swap_limit": cgroup("memory.swap.max", "memory/memory.memsw.limit_in_bytes"),
}
print(json.dumps(report))
