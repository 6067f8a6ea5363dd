"""The list of what a job made: everything in its results, and what it changed in its workspace.

Paths start with the name of an area, as in the run folder.
"""

import hashlib
import os
import posixpath
from dataclasses import dataclass, field
from pathlib import Path

from fetchml_ray.system.scan import PathInfo

TASK_AREAS = ("results", "workspace", "tracking")
RANKS = "ranks"
"""`ranks/N/PATH` is rank N's own version of a path that another rank has too."""
AREAS = (*TASK_AREAS, RANKS)
DELETED = "deleted"
"""The kind of an output that the job removed from its workspace."""

Outputs = dict[str, PathInfo]


@dataclass
class Listing:
    """An attempt's outputs as its node sees them."""

    found: Outputs = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By path, why something could not be listed."""
    writing: list[str] = field(default_factory=list)
    """The files that are open for writing, or were when the job was stopped."""
    at_ns: int = 0
    """The node's time now, or when the job ended."""
    ending: bool = False
    """The job was thought to run, and has been stopped or has ended."""
    signalled_ns: list[int] = field(default_factory=list)
    """When the keeper told the job to stop, and when it killed it."""
    incomplete: bool = False
    """The ended job has files that this lacks, so the node keeps its folder."""
    elsewhere: list[str] = field(default_factory=list)
    """What an ended job wrote outside the folders that are kept."""
    inherited: dict[str, int] = field(default_factory=dict)
    """For a gang's task, the paths that are as it was given them, and the rank that each is of."""
    now_ns: int = 0
    """The node's time as it answered."""
    unstarted: bool = False
    """The task never started, so its folder holds only what it was given: in a gang, of every rank."""


def of_rank(rank: int, path: str) -> str:
    """Returns the path under `ranks/` that holds one rank's version of `path`."""
    return f"{RANKS}/{rank}/{path}"


def split_rank(path: str) -> tuple[int | None, str]:
    """The reverse of `of_rank`. A path that is not under `ranks/` has no rank."""
    area, _, rest = path.partition("/")
    number, _, inner = rest.partition("/")
    return (int(number), inner) if area == RANKS and number.isdecimal() else (None, path)


def version_name(path: str, info: PathInfo) -> str:
    """Returns a file name that is unique to one version of an output, for temporary copies."""
    return hashlib.sha256(os.fsencode(f"{path} {tuple(info)}")).hexdigest()[:32]


def link_stays_inside(path: str, target: str) -> bool:
    """Whether a link can be kept without ever leading out of its area.

    `..` is allowed only at the front. After a name, which may itself be a link, it could go anywhere.
    """
    parts = target.split("/")
    ups = next((i for i, part in enumerate(parts) if part != ".."), len(parts))
    return not posixpath.isabs(target) and ".." not in parts[ups:] and ups < path.count("/")


def write_part(file: Path, info: PathInfo, offset: int, data: bytes) -> bool:
    """Writes part of an output. Returns whether it was the last, which also sets mode and time."""
    with file.open("r+b" if offset else "wb") as stream:
        stream.seek(offset)
        stream.write(data)
    if offset + len(data) < info.size:
        return False
    set_metadata(file, info)
    return True


def set_metadata(file: Path | int, info: PathInfo) -> None:
    os.chmod(file, info.mode)  # noqa: PTH101
    os.utime(file, ns=(info.modified_ns, info.modified_ns))
