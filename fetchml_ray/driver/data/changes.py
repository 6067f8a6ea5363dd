"""Deciding which of a job's changes reach its run folder, so that every checkpoint there is whole."""

from collections import defaultdict
from collections.abc import Mapping

from fetchml_ray.driver.data.checkpoints import Checkpoints, folders_above, parent_of
from fetchml_ray.model.outputs import DELETED, Listing, Outputs
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.system.scan import FILE, FOLDER, PathInfo

_QUIET_NS = 3 * 10**9
"""A checkpoint's folder is taken to be finished once nothing in it has been written for this long."""
_SIGNAL_NS = 50 * 10**6
"""For a signal to reach the job. What it writes later, it writes knowing that it is to stop."""
_SAME_SAVE_NS = 60 * 10**9
_CRASHES = (None, 134, 135, 137, 139)
"""The exit codes of a job that had no chance to finish a save: killed, aborted or faulted."""


class Changes:
    """What a node has, against what the run folder has. A change that is held is not made."""

    def __init__(self, spec: JobSpec, listing: Listing, present: Outputs) -> None:
        self.listing, self.present, self.found = listing, present, dict(listing.found)
        self.names = Checkpoints(spec, [*self.found, *present])
        self.held: dict[str, str] = {}
        """By path, why."""
        self.ranks: dict[str, int] = {}
        """Which rank each path is of, if there are several."""

    def files(self) -> Outputs:
        """The files that are new or changed, and not held."""
        return {
            path: info
            for path, info in self.found.items()
            if info.kind == FILE and info != self.present.get(path) and path not in self.held
        }

    def logs_and_others(self) -> tuple[Outputs, Outputs]:
        """Those files, by whether they are of use at any length."""
        files = self.files()
        logs = {path: info for path, info in files.items() if self.names.is_log(path)}
        return logs, {path: info for path, info in files.items() if path not in logs}

    def hold_unfinished(self, wait_for_new: bool = True) -> None:
        """For a job that runs: holds what it is still writing.

        A job whose save fails closes the file, and may take a while to end. So a checkpoint that
        has shrunk is held for a while, and with `wait_for_new` so is a new one.
        """
        writing, reasons = set(self.listing.writing), {}
        for path, info in self.files().items():
            if self.names.is_log(path):
                if path in writing and info.size < self.present.get(path, info).size:
                    reasons[path] = "it is being written afresh"
            elif path in writing:
                reasons[path] = "it is open for writing"
            elif self.names.group(path) != path and self._is_recent(info):
                reasons[path] = "its folder is still being written"
            elif self.names.is_checkpoint(path):
                age, is_new = abs(self.listing.at_ns - info.modified_ns), path not in self.present
                if self._is_shorter(path, info) and age < _SAME_SAVE_NS:
                    reasons[path] = "it is shorter than before"
                elif wait_for_new and is_new and age < _QUIET_NS:
                    reasons[path] = "it has only just been written"
        self.hold(reasons)

    def hold_cut_short(self, exit_code: int | None) -> None:
        """For a job that has ended: holds what its end may have left half-written."""
        if exit_code == 0:
            return
        names, listing, reasons = self.names, self.listing, {}
        files = {path: info for path, info in self.files().items() if not names.is_log(path)}
        by_signal = exit_code is None or exit_code > 128
        writing = set(listing.writing if by_signal else ())
        # Only a keeper notes its signals, and the kernel ends a job without one.
        unseen = exit_code in _CRASHES and not listing.signalled_ns
        cuts = listing.signalled_ns * by_signal + [listing.at_ns] * unseen
        saved: defaultdict[str, int] = defaultdict(int)
        for path, info in files.items():
            saved[names.group(path)] = max(saved[names.group(path)], info.modified_ns)
        last_save = max(
            (i.modified_ns for p, i in files.items() if names.is_checkpoint(p)), default=0
        )
        for path, info in files.items():
            known, at = names.is_checkpoint(path), saved[names.group(path)]
            is_last = info.modified_ns >= last_save and listing.at_ns - at < _SAME_SAVE_NS
            if path in writing and (known or path in self.present):
                reasons[path] = "it was open for writing"
            elif known and is_last and self._is_shorter(path, info):
                reasons[path] = "it was written last, and is shorter than before"
            elif names.named_folder(path) and any(
                -_SIGNAL_NS < cut - at < _QUIET_NS for cut in cuts
            ):
                reasons[path] = "its folder was still being written"
            elif known and unseen and self._is_recent(info) and not self._is_as_long(path, info):
                reasons[path] = "it was written just before the job was killed"
        self.hold(reasons)

    def hold(self, reasons: Mapping[str, str]) -> None:
        """Holds these files, the rest of their checkpoints, and whatever may point at those."""
        self.held |= reasons
        names = self.names
        groups = {names.group(path): path for path in reasons if names.is_checkpoint(path)}
        if not groups:
            return
        beside = {parent_of(group): path for group, path in groups.items()}
        for path, info in {**self.present, **self.found}.items():
            if self.found.get(path) == self.present.get(path):
                continue
            # Its parent's group takes in a folder, so ask about a file inside it.
            group = names.named_folder(f"{path}/") if info.kind == FOLDER else names.group(path)
            cause = groups.get(group or path)
            if info.kind == FILE and names.is_log(path):
                cause = cause if names.named_folder(path) and group not in self.present else None
            elif not cause and names.is_pointer(path, info):
                cause = beside.get(parent_of(path))
            if cause:
                self.held.setdefault(path, f"it goes with {cause}")

    def outcome(self) -> Outputs:
        """What the run folder is to hold."""
        wanted = {path: info for path, info in self.found.items() if path not in self.held}
        staying = {*self.held, *self._deletions_to_postpone()} & self.present.keys()
        for path in sorted(staying):
            wanted.setdefault(path, self.present[path])
        for path in [p for p in wanted.keys() - staying if wanted[p].kind != DELETED]:
            wanted |= dict.fromkeys(folders_above(path), PathInfo(FOLDER))
        for above in {above for path in staying for above in folders_above(path)}:
            wanted.setdefault(above, PathInfo(FOLDER))
        for path in sorted(wanted):
            has_folder = "/" not in (at := parent_of(path)) or wanted.get(at) == PathInfo(FOLDER)
            if not has_folder and wanted[path].kind != DELETED:
                del wanted[path]
        return wanted

    def _deletions_to_postpone(self) -> list[str]:
        """The last save that the job deleted stays, while the one that replaces it has not arrived."""
        gone = self.present.keys() - self.found.keys()
        if self.listing.problems:
            return list(gone)
        waiting = (path for path in self.held if not self.names.is_log(path))
        places = {parent_of(self.names.group(path)) for path in waiting}
        saved: defaultdict[str, int] = defaultdict(int)
        for path in gone:
            group = self.names.group(path)
            saved[group] = max(saved[group], self.present[path].modified_ns)
        newest: defaultdict[str, int] = defaultdict(int)
        for group, at in saved.items():
            newest[parent_of(group)] = max(newest[parent_of(group)], at)
        staying = {
            group
            for group, at in saved.items()
            if parent_of(group) in places and newest[parent_of(group)] - at < _SAME_SAVE_NS
        }
        return [path for path in gone if self.names.group(path) in staying]

    def _is_shorter(self, path: str, info: PathInfo) -> bool:
        """Two whole versions of a checkpoint may differ by a few bytes."""
        return info.size < 0.99 * self.present.get(path, info).size

    def _is_as_long(self, path: str, info: PathInfo) -> bool:
        return path in self.present and info.size >= self.present[path].size

    def _is_recent(self, info: PathInfo) -> bool:
        return abs(self.listing.at_ns - info.modified_ns) < _QUIET_NS
