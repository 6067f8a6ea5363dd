"""Copying a run folder from the driver."""

import os
from collections.abc import Callable
from pathlib import Path

from pathspec import GitIgnoreSpec

from fetchml_ray.client.connection import Connection
from fetchml_ray.client.following import job_path
from fetchml_ray.content.tree import is_relative
from fetchml_ray.model.errors import NotFound, Refused
from fetchml_ray.model.outputs import Outputs, link_stays_inside
from fetchml_ray.system.files import replacing
from fetchml_ray.system.scan import FILE, FOLDER, LINK, PathInfo


def download(
    connection: Connection,
    id: str,
    destination: Path,
    only: str | None = None,
    overwrite: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> Outputs:
    """Returns the files. It checks first that it would replace nothing, and skips what is there."""
    listed = {
        path: PathInfo(*fields) for path, fields in connection.get(f"{job_path(id)}/files").items()
    }
    wanted = {path: output for path, output in sorted(listed.items()) if is_relative(path)}
    if only:
        matcher = GitIgnoreSpec.from_lines([only])
        wanted = {path: output for path, output in wanted.items() if matcher.match_file(path)}
        if not wanted:
            raise NotFound(f"job {id} has no file that matches {only!r}")
    try:
        todo = {path: o for path, o in wanted.items() if not _is_there(destination / path, o)}
        taken = [path for path in todo if os.path.lexists(destination / path)]
        if taken and not overwrite:
            raise Refused(
                f"{destination / taken[0]} is already there; choose another folder, or add --force"
            )
        for count, (path, output) in enumerate(todo.items(), 1):
            progress(f"copying {count} of {len(todo)}")
            _fetch(connection, id, path, output, destination / path)
    except OSError as error:
        raise Refused(f"cannot write {error.filename or destination}: {error.strerror}") from None
    return {path: output for path, output in wanted.items() if output.kind == FILE}


def _is_there(target: Path, output: PathInfo) -> bool:
    if target.is_symlink():
        return str(target.readlink()) == output.target
    if output.kind == FILE and target.is_file():
        return (target.stat().st_size, target.stat().st_mtime_ns) == (
            output.size,
            output.modified_ns,
        )
    return output.kind == FOLDER and target.is_dir()


def _fetch(connection: Connection, id: str, path: str, output: PathInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if output.kind == FOLDER:
        target.mkdir()
    elif output.kind == LINK and link_stays_inside(path, output.target):
        target.unlink(missing_ok=True)
        target.symlink_to(output.target)
    elif output.kind == FILE:
        with replacing(target, output.mode | 0o600, durable=False) as stream:
            stream.writelines(connection.download(f"{job_path(id)}/file", path=path))
        os.utime(target, ns=(output.modified_ns, output.modified_ns))
