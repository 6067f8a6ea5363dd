"""Listing what a job has made, and which of it may be half-written."""

import errno
import json
import os
import shutil
import time
from contextlib import suppress

from fetchml_ray.model.outputs import DELETED, Listing, Outputs, of_rank, split_rank
from fetchml_ray.protocol.attempt_folder import JOB_MARK, WORKSPACE, AttemptFolder
from fetchml_ray.protocol.launch import Launch
from fetchml_ray.runner.reaper import has_keeper, stored_outcome
from fetchml_ray.system.files import read_range
from fetchml_ray.system.open_files import open_for_writing
from fetchml_ray.system.scan import FILE, FOLDER, PathInfo, Scan, scan_folder
from fetchml_ray.system.units import MB

_NEARLY_FULL = 32 * MB
_LAST_MINUTE_NS = 60 * 10**9
_AREAS = {"results": "results", "workspace": WORKSPACE, "tracking": "tracking"}
_MAX_NAMED = 5


def in_job(path: str) -> str:
    """Where an output lies within the job's own folder, on the node of the rank that it is of."""
    area, _, rest = split_rank(path)[1].partition("/")
    return f"{_AREAS[area]}/{rest}"


def scan_outputs(folder: AttemptFolder, ended: bool) -> Scan:
    """Lists the job's results, its trackers' files and what it changed in its workspace."""
    whole = Scan()
    for area, place in _AREAS.items():
        scan = scan_folder(folder.job, place, unlock=ended)
        found = (
            scan.found if area != "workspace" or scan.problems.get("") else _changed(folder, scan)
        )
        whole.found |= {f"{area}/{path}": output for path, output in found.items()}
        whole.problems |= {f"{area}/{path}": text for path, text in scan.problems.items()}
        whole.inodes |= {f"{area}/{path}": inode for path, inode in scan.inodes.items()}
    return whole


def list_outputs(folder: AttemptFolder, ended: bool) -> Listing:
    if not folder.path.exists():
        return Listing(problems={"results/": "its folder is gone from the node"})
    scan, unstarted = scan_outputs(folder, ended), not folder.launch.exists()
    listing = Listing(scan.found, scan.problems, at_ns=time.time_ns(), unstarted=unstarted)
    files = {path: output for path, output in scan.found.items() if output.kind == FILE}
    if ended:
        signals = dict(json.loads(read_range(folder.interrupted, 0, 64 * MB) or b"[]"))
        writing, listing.signalled_ns = set[int]().union(*signals.values()), list(signals)
        last = max((output.modified_ns for output in files.values()), default=0)
        outcome = stored_outcome(folder)
        if outcome and outcome.finished_at:
            listing.at_ns = int(outcome.finished_at * 1e9)
        else:  # Its supervisor sampled its usage for as long as it ran.
            listing.at_ns = max(
                last, folder.usage.stat().st_mtime_ns if folder.usage.exists() else 0
            )
        if any(why != os.strerror(errno.ENOENT) for why in scan.problems.values()):
            listing.incomplete = True
            folder.incomplete.touch()
        listing.elsewhere = _written_elsewhere(folder)
        if shutil.disk_usage(folder.path).free < _NEARLY_FULL:
            for path, output in files.items():
                if last - output.modified_ns < _LAST_MINUTE_NS:
                    listing.problems[path] = "the node's disk was full, so it may be cut short"
    else:
        writing = open_for_writing(folder.path, JOB_MARK) if files else set()
        listing.ending = folder.interrupted.exists() or not has_keeper(folder)
    listing.writing = [path for path in files if scan.inodes[path] in writing]
    listing.inherited, listing.now_ns = _inherited(folder, scan.found), time.time_ns()
    return listing


def _inherited(folder: AttemptFolder, found: Outputs) -> dict[str, int]:
    if not (folder.inherited.exists() and folder.launch.exists()):
        return {}
    given, ranks = json.loads(folder.inherited.read_bytes())
    own, inherited = Launch.decode(folder.launch.read_bytes()).rank, {}
    for path, info in found.items():
        if info.kind != FOLDER and given.get(of_rank(own, path)) == list(info):
            inherited[path] = own
        elif given.get(path) == list(info):
            inherited[path] = ranks.get(path, 0)
    return inherited


def _changed(folder: AttemptFolder, scan: Scan) -> Outputs:
    before = {
        path: PathInfo(*was) for path, was in json.loads(folder.baseline.read_bytes()).items()
    }
    found = scan.found
    # git rewrites its index whenever it looks. A commit that the job makes is kept.
    if before.get(".git/objects/pack/pack-job.pack") and not any(
        path.startswith(".git/objects/") and path not in before for path in found
    ):
        found = found | {path: info for path, info in before.items() if path.startswith(".git/")}
    changed = {path: PathInfo(DELETED) for path in before if path not in found}
    for path, output in found.items():
        if output != before.get(path) and "__pycache__" not in path.split("/"):
            changed[path] = output
            while path := path.rpartition("/")[0]:
                changed[path] = PathInfo(FOLDER)
    return changed


def _written_elsewhere(folder: AttemptFolder) -> list[str]:
    """The first few names beside the workspace and in the home. Hidden ones are tools' own."""
    found = []
    for shown, place in (("..", folder.workspace.parent), ("~", folder.job / "home")):
        with suppress(OSError):
            for entry in [] if place.is_symlink() else sorted(place.iterdir()):
                if entry != folder.workspace and not entry.name.startswith("."):
                    inside = scan_folder(entry).found.values()
                    if entry.is_file() or any(each.kind == FILE for each in inside):
                        found.append(f"{shown}/{entry.name}")
    return found[:_MAX_NAMED] + ["and more"] * (len(found) > _MAX_NAMED)
