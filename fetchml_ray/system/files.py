"""Writing, locking and removing files so that a crash leaves nothing half-done."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def draft_beside(path: Path) -> Path:
    return path.with_name(f".{os.urandom(8).hex()}.part")


@contextmanager
def replacing(path: Path, mode: int = 0o644, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears under `path` whole, or not at all."""
    draft = draft_beside(path)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, data: str | bytes, mode: int = 0o644, durable: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode, durable) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def token_in(path: Path, size: int = 32) -> str:
    """The random text in an owner-only file. Of two first callers, both get the same."""
    if not path.exists():
        draft = draft_beside(path)
        write_whole(draft, os.urandom(size).hex(), 0o600)
        with suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return path.read_text().strip()


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Holds a lock that ends with its holder. A child that is given the descriptor shares it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        yield stream.fileno()


def remove_tree(path: Path) -> None:
    """Removes a folder, even where a job has taken away its own permission to."""
    import shutil  # It brings three compression libraries, and no keeper needs it.

    shutil.rmtree(path, ignore_errors=True)
    if not path.exists():
        return
    path.chmod(stat.S_IRWXU)
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(stat.S_IRWXU)
    shutil.rmtree(path)


def remove_path(path: Path) -> None:
    """Removes whatever is there, and follows no link."""
    if path.is_dir() and not path.is_symlink():
        remove_tree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def read_range(path: Path, offset: int, size: int) -> bytes:
    """Part of a file that may not exist yet."""
    try:
        with path.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)
    except FileNotFoundError:
        return b""


def read_end(path: Path, size: int) -> bytes:
    return read_range(path, max(0, size_of(path) - size), size)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
