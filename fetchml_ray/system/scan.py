"""Listing and opening files in a folder that a job controls, without ever following a link."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MAX_OUTPUTS = 500_000
MAX_DEPTH = 100
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


FILE, FOLDER, LINK, SPECIAL = "file", "folder", "link", "special"


class PathInfo(NamedTuple):
    """What is at a path. A file that was written since has another size or time."""

    kind: str
    size: int = 0
    modified_ns: int = 0
    mode: int = 0
    target: str = ""
    """Of a link."""


@dataclass
class Scan:
    found: dict[str, PathInfo] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


@contextmanager
def folder_beneath(root: Path, path: str) -> Iterator[int]:
    """Opens each step of the path in turn, so that none can be swapped for a link meanwhile."""
    with ExitStack() as opened:
        at = None
        for name in (str(root), *filter(None, path.split("/"))):
            at = os.open(name, _FOLDER_FLAGS, dir_fd=at)
            opened.callback(os.close, at)
        assert at is not None
        yield at


def read_beneath(root: Path, path: str, offset: int, size: int) -> tuple[bytes, PathInfo]:
    """Part of a regular file, and what the file was like just afterwards."""
    parent, _, name = path.rpartition("/")
    with folder_beneath(root, parent) as at:
        file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=at)
    try:
        data = os.pread(file, size, offset) if stat.S_ISREG(os.fstat(file).st_mode) else b""
        return data, described(os.fstat(file))
    finally:
        os.close(file)


def described(status: os.stat_result) -> PathInfo:
    if stat.S_ISDIR(status.st_mode):
        return PathInfo(FOLDER)
    if not stat.S_ISREG(status.st_mode):
        return PathInfo(SPECIAL)
    mode = status.st_mode & 0o777 | stat.S_IRUSR
    return PathInfo(FILE, status.st_size, status.st_mtime_ns, mode)


def scan_folder(root: Path, path: str = "", unlock: bool = False) -> Scan:
    """`unlock`, for a job that has ended, takes back what it locked or owned, and clears set-id bits."""
    scan = Scan()
    try:
        with folder_beneath(root, path) as at:
            _walk(at, "", scan, unlock)
    except OSError as error:
        scan.problems[""] = error.strerror or "unreadable"
    return scan


def _walk(at: int, prefix: str, scan: Scan, unlock: bool) -> None:
    with os.scandir(at) as entries:
        for entry in entries:
            path = prefix + entry.name
            if len(scan.found) >= MAX_OUTPUTS:
                scan.problems[""] = f"only the first {MAX_OUTPUTS} files are kept"
                return
            try:
                _visit(at, entry, path, scan, unlock)
            except FileNotFoundError:
                scan.found.pop(path, None)
            except OSError as error:
                scan.problems[path] = error.strerror or "unreadable"


def _visit(at: int, entry: os.DirEntry[str], path: str, scan: Scan, unlock: bool) -> None:
    status = entry.stat(follow_symlinks=False)
    if stat.S_ISLNK(status.st_mode):
        scan.found[path] = PathInfo(LINK, target=os.readlink(entry.name, dir_fd=at))
        return
    output = scan.found[path] = described(status)
    wanted = status.st_mode & 0o777 | stat.S_IRWXU if output.kind == FOLDER else output.mode
    if unlock and output.kind != SPECIAL and stat.S_IMODE(status.st_mode) != wanted:
        os.chmod(entry.name, wanted, dir_fd=at)
    if unlock and status.st_uid and not os.getuid():
        os.chown(entry.name, 0, os.getgid(), dir_fd=at, follow_symlinks=False)
    if output.kind != FOLDER:
        return
    if path.count("/") >= MAX_DEPTH:
        scan.problems[path] = f"nested over {MAX_DEPTH} folders deep"
        return
    inner = os.open(entry.name, _FOLDER_FLAGS, dir_fd=at)
    try:
        _walk(inner, f"{path}/", scan, unlock)
    finally:
        os.close(inner)
