"""The list of what a job made: everything in its results, and what it changed in its workspace.

Paths start with the name of an area, as in the run folder.
"""

import os
import posixpath
from pathlib import Path

from fetchml_ray.system.scan import PathInfo

AREAS = ("results", "workspace", "tracking")
DELETED = "deleted"
"""The kind of an output that the job removed from its workspace."""

Outputs = dict[str, PathInfo]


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
    file.chmod(info.mode)
    os.utime(file, ns=(info.modified_ns, info.modified_ns))
    return True
