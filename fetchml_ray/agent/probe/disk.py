"""Whether a node's disk can take another job."""

import shutil
import tempfile

from fetchml_ray.protocol.cluster import NodeError
from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.system.units import format_size


def check_disk(work: WorkFolder) -> int:
    """Returns the bytes that are free, once a small file could be written if any are."""
    if free := shutil.disk_usage(work.path).free:
        work.attempts.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=work.attempts, buffering=0) as stream:
            stream.write(b"\0")
    return free


def require_free(work: WorkFolder, least: int) -> None:
    if (free := shutil.disk_usage(work.path).free) < least:
        raise NodeError(f"only {format_size(free)} is free under {work.path}")
