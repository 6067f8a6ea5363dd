"""Tells which file operation a held system call stands for."""

import ctypes
import os
import re
from pathlib import Path
from typing import NamedTuple

from tests.frameworks import seccomp
from tests.frameworks.programs import OUT

_AT_CWD, _AT_REMOVE_FOLDER, _LONGEST_PATH = -100, 0x200, 4096
_ON_DESCRIPTOR = {
    **dict.fromkeys(["write", "writev", "pwrite64", "pwritev", "sendfile"], ("write", 0)),
    "copy_file_range": ("write", 2),
    "ftruncate": ("truncate", 0),
    "fallocate": ("truncate", 0),
    "fsync": ("fsync", 0),
    "fdatasync": ("fsync", 0),
    "fchmod": ("chmod", 0),
    "close": ("close", 0),
}
"""For each call, the kind of operation and which argument is the descriptor."""
_ON_PATH = ["open", "mkdir", "rmdir", "unlink", "chmod", "rename"]
_ON_PATH_IN_FOLDER = {
    "openat": "open",
    "mkdirat": "mkdir",
    "unlinkat": "unlink",
    "fchmodat": "chmod",
    "renameat": "rename",
    "renameat2": "rename",
}


def held_calls():
    """Returns their names by number. With `exit_group`, a process waits after its last operation."""
    return seccomp.numbers_of([*_ON_DESCRIPTOR, *_ON_PATH, *_ON_PATH_IN_FOLDER, "exit_group"])


class Operation(NamedTuple):
    rank: int
    kind: str
    """A file operation, or "step" or "weights" for such a line of output."""
    subject: str
    """A path in the working folder, or the rest of the line. For a rename it is the new name."""
    source: str | None = None
    """The old name in a rename, unless the file comes from outside `OUT`."""

    def __str__(self):
        return f"{self.kind} {self.subject}" + (f" from {self.source}" if self.source else "")


def is_open_for_writing(descriptor):
    """Takes a link in /proc, whose own permissions say how the file was opened."""
    return bool(descriptor.lstat().st_mode & 0o200)


def operation_of(rank, name, call):
    """Returns None for a call that does not write under `OUT`, or that is bound to fail."""
    thread, arguments = Path(f"/proc/{call.thread}"), call.arguments
    if name == "write" and arguments[0] == 1:
        text = _read(thread, arguments[1], min(arguments[2], 100))
        line = re.fullmatch(rb"(step|weights) (\w+)\n?", text)
        return line and Operation(rank, line[1].decode(), line[2].decode())
    if name in _ON_DESCRIPTOR:
        kind, index = _ON_DESCRIPTOR[name]
        descriptor = thread / "fd" / str(arguments[index])
        if not (descriptor.is_file() and is_open_for_writing(descriptor)):
            return None
        path = in_out(thread, descriptor.readlink())
        return path and Operation(rank, kind, path)
    if name in _ON_PATH:
        first, second = arguments[:2]
        rest = [_AT_CWD, second] if name == "rename" else [second]
        return _on_path(rank, name, thread, [_AT_CWD, first, *rest])
    if name in _ON_PATH_IN_FOLDER:
        is_rmdir = name == "unlinkat" and arguments[2] & _AT_REMOVE_FOLDER
        return _on_path(rank, "rmdir" if is_rmdir else _ON_PATH_IN_FOLDER[name], thread, arguments)
    return None


def in_out(process, path):
    """Returns an absolute path of this process as one in its working folder, if it is under `OUT`."""
    inner = os.path.relpath(path, (process / "cwd").readlink())
    return inner if inner.partition("/")[0] == OUT else None


def _on_path(rank, kind, thread, arguments):
    if kind == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return None
    path = _path(thread, *arguments[:2])
    if kind == "rename":
        target = _path(thread, *arguments[2:4])
        return target and Operation(rank, kind, target, path)
    if not path:
        return None
    there = thread / "cwd" / path
    if kind == "mkdir":
        works = there.parent.exists() and not there.exists()
    elif kind == "rmdir":
        works = not any(there.iterdir())
    elif kind == "open" and arguments[2] & os.O_CREAT:
        works = there.parent.exists()
    else:
        works = there.exists()
    return Operation(rank, kind, path) if works else None


def _path(thread, folder, address):
    folder = ctypes.c_int(folder).value
    base = thread / ("cwd" if folder == _AT_CWD else f"fd/{folder}")
    name = os.fsdecode(_read(thread, address, _LONGEST_PATH).partition(b"\0")[0])
    return in_out(thread, base.readlink() / name)


def _read(thread, address, size):
    with (thread / "mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
