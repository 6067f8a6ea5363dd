"""A node's side of moving what a job made: out to the run folder, and back for a later attempt."""

import json
import os
import shutil
from pathlib import Path

from fetchml_ray.model.outputs import DELETED, Outputs, write_part
from fetchml_ray.protocol.attempt_folder import WORKSPACE, AttemptFolder
from fetchml_ray.protocol.calls import Span
from fetchml_ray.system.files import draft_beside, remove_tree
from fetchml_ray.system.scan import (
    FILE,
    FOLDER,
    LINK,
    PathInfo,
    Scan,
    described,
    folder_beneath,
    read_beneath,
    scan_folder,
)
from fetchml_ray.system.units import MB

_NEARLY_FULL = 32 * MB
_LAST_MINUTE_NS = 60 * 10**9
_AREAS = {"results": "results", "workspace": WORKSPACE, "tracking": "tracking"}


def in_job(path: str) -> str:
    """Where an output lies within the job's own folder."""
    area, _, rest = path.partition("/")
    return f"{_AREAS[area]}/{rest}"


def list_outputs(folder: AttemptFolder, ended: bool) -> Scan:
    """Lists the job's results, its trackers' files and what it changed in its workspace."""
    listing = Scan()
    for area, place in _AREAS.items():
        scan = scan_folder(folder.job, place, unlock=ended)
        found = (
            scan.found if area != "workspace" or scan.problems.get("") else _changed(folder, scan)
        )
        listing.found |= {f"{area}/{path}": output for path, output in found.items()}
        listing.problems |= {f"{area}/{path}": text for path, text in scan.problems.items()}
    if ended and shutil.disk_usage(folder.path).free < _NEARLY_FULL:
        last = max((output.modified_ns for output in listing.found.values()), default=0)
        for path, output in listing.found.items():
            if output.kind == FILE and last - output.modified_ns < _LAST_MINUTE_NS:
                listing.problems[path] = "the node's disk was full, so it may be cut short"
    return listing


def _changed(folder: AttemptFolder, scan: Scan) -> Outputs:
    before = {
        path: PathInfo(*was) for path, was in json.loads(folder.baseline.read_bytes()).items()
    }
    changed = {path: PathInfo(DELETED) for path in before if path not in scan.found}
    for path, output in scan.found.items():
        if output != before.get(path) and "__pycache__" not in path.split("/"):
            changed[path] = output
            while path := path.rpartition("/")[0]:
                changed[path] = PathInfo(FOLDER)
    return changed


def read_outputs(folder: AttemptFolder, spans: list[Span]) -> list[bytes | str]:
    """For each span its bytes, or why not. A file that is being written is never sent torn."""
    answers: list[bytes | str] = []
    for path, listed, offset, size in spans:
        try:
            data, found = read_beneath(folder.job, in_job(path), offset, size)
            answers.append(data if found == listed else "it was being written")
        except OSError as error:
            answers.append(error.strerror or "unreadable")
    return answers


def link_outputs(folder: AttemptFolder, paths: list[str], run_folder: Path) -> list[str]:
    """Gives each file a second name in the run folder. Returns those that must be copied instead."""
    failed = []
    for path in paths:
        try:
            _link_output(folder, path, run_folder / path)
        except OSError:
            failed.append(path)
    return failed


def _link_output(folder: AttemptFolder, path: str, target: Path) -> None:
    parent, _, name = in_job(path).rpartition("/")
    draft = draft_beside(target)
    with folder_beneath(folder.job, parent) as at:
        os.link(name, draft, src_dir_fd=at, follow_symlinks=False)
    try:
        if described(draft.lstat()).kind != FILE:
            raise FileNotFoundError(path)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def restore_layout(folder: AttemptFolder, outputs: Outputs, link_from: Path | None) -> list[str]:
    """Recreates all but the files' bytes in a fresh attempt. Returns the files that need them."""
    needed = []
    for path, output in sorted(outputs.items()):
        target = folder.job / in_job(path)
        if os.path.realpath(target.parent) != str(target.parent) or not target.parent.is_dir():
            continue
        if target.is_symlink() or not target.is_dir():
            target.unlink(missing_ok=True)
        elif output.kind != FOLDER:
            remove_tree(target)
        if output.kind == FOLDER:
            target.mkdir(exist_ok=True)
        elif output.kind == LINK:
            target.symlink_to(output.target)
        elif output.kind == FILE and not (link_from and _linked(link_from / path, target)):
            needed.append(path)
    return needed


def _linked(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def restore_bytes(folder: AttemptFolder, parts: list[tuple[Span, bytes]]) -> None:
    for (path, info, offset, _), data in parts:
        write_part(folder.job / in_job(path), info, offset, data)
