"""Holding back a gang's checkpoint until every rank's part of the same save is there.

Paths that differ only in their numbers are a family. A family of which several ranks have files is
sharded, and each of those ranks has a part in every save.
"""

import re
from collections import defaultdict

from fetchml_ray.driver.data.changes import Changes
from fetchml_ray.driver.data.checkpoints import Checkpoints, parent_of
from fetchml_ray.driver.data.ranks import Merged, RankListing
from fetchml_ray.model.outputs import Listing, Outputs, of_rank, split_rank
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.system.scan import FILE

_NUMBER = re.compile(r"\d+")
_RANK_IN_NAME = re.compile(r"(rank|shard|node|proc|worker|rng_state)[a-z]*[-_=]?\d+", re.IGNORECASE)
_FIRST_SAVE_NS = 60 * 10**9
"""How long other ranks get to add their parts to a first save that is named like a shard."""
_SETTLING_FACTOR = 3
"""Parts that were written some time apart are one save once this many times as long has passed."""
_KILLED = 137

_Parts = dict[int, list[str]]
"""The files of one family in one checkpoint, by rank."""


def _family(path: str) -> str:
    return _NUMBER.sub("#", split_rank(path)[1])


class _GangCheckpoints(Checkpoints):
    """Groups the parts of one save together, also those that are not in one folder."""

    def __init__(self, plain: Checkpoints, shards: list[str]) -> None:
        self._plain, self._saves = plain, {}
        for _, path in map(split_rank, shards):
            group, is_named = plain.group(path), plain.named_folder(path)
            self._saves[group] = _RANK_IN_NAME.sub("#", group) if is_named else _family(group) + "#"

    def named_folder(self, path: str) -> str | None:
        folder = self._plain.named_folder(split_rank(path)[1])
        return folder and self._saves.get(folder, folder)

    def group(self, path: str) -> str:
        group = self._plain.group(inner := split_rank(path)[1])
        return self._saves.get(group, path if group == inner else group)

    def is_checkpoint(self, path: str) -> bool:
        return self._plain.is_checkpoint(split_rank(path)[1])

    def is_log(self, path: str) -> bool:
        return self._plain.is_log(split_rank(path)[1])


class GangChanges(Changes):
    """What all of a gang's nodes have, against what the run folder has."""

    def __init__(
        self, spec: JobSpec, listings: list[RankListing], merged: Merged, present: Outputs
    ) -> None:
        super().__init__(spec, _as_one(listings, merged), present)
        self._spec, self._merged, self._listings = spec, merged, {e.rank: e for e in listings}
        self.ranks = merged.ranks
        plain = Checkpoints(spec, [split_rank(path)[1] for path in (*self.found, *present)])
        self._writers: defaultdict[str, set[int]] = defaultdict(set)
        files = [
            path
            for path, info in self.found.items()
            if info.kind == FILE and plain.is_checkpoint(split_rank(path)[1])
        ]
        for path in files:
            self._writers[_family(path)].add(merged.ranks[path])
        self._shards = [
            path
            for path in files
            if len(self._writers[_family(path)]) > 1
            or _RANK_IN_NAME.search(split_rank(path)[1])
            or path.endswith(".distcp")
        ]
        self.names = _GangCheckpoints(plain, self._shards)

    def hold_unfinished(self, wait_for_new: bool = True) -> None:
        for each in self._listings.values():
            if not each.succeeded:
                own = self._changes_of(each)
                own.hold_unfinished(wait_for_new)
                self._hold_like(own, each.rank)
        self._hold_partial_saves()

    def hold_cut_short(self, exit_code: int | None) -> None:
        """Each task's own code counts. A launcher exits with 1 however its workers have died."""
        for each in self._listings.values():
            own = self._changes_of(each)
            own.hold_cut_short(0 if each.exit_code == 0 else _KILLED)
            self._hold_like(own, each.rank)
        self._hold_partial_saves()

    def _changes_of(self, each: RankListing) -> Changes:
        """One task's, as if it were a job of its own, so that its node's clock judges them."""
        places = {path: self._merged.place_of(each.rank, path) for path in each.listing.found}
        before = {path: self.present[at] for path, at in places.items() if at in self.present}
        own = Changes(self._spec, each.listing, before)
        own.found = {path: info for path, info in own.found.items() if places[path]}
        return own

    def _hold_like(self, own: Changes, rank: int) -> None:
        places = ((self._merged.place_of(rank, path), why) for path, why in own.held.items())
        self.hold({place: f"{why}, on rank {rank}" for place, why in places if place})

    def _hold_partial_saves(self) -> None:
        saves: defaultdict[tuple[str, str], _Parts] = defaultdict(dict)
        for path in self._shards:
            parts = saves[self.names.group(path), _family(path)]
            parts.setdefault(self._merged.ranks[path], []).append(path)
        ranks = range(self._spec.nodes or 1)
        finished = {each.rank for each in self._listings.values() if each.succeeded}
        reasons, kept = {}, {_family(path) for path in self.present}
        for (_, family), parts in saves.items() if len(finished) < len(ranks) else ():
            changed = [path for paths in parts.values() for path in paths if self._is_new(path)]
            if not changed:
                continue
            expected = self._writers[family]
            # Only a save that has been kept shows which ranks have a part.
            is_unproven = len(expected) == 1 or family not in kept
            # A rank whose node is lost may have its part, however old the save is.
            is_unknown = family not in kept and len(self._listings) < len(ranks)
            if is_unknown or (is_unproven and self._age_ns(changed) < _FIRST_SAVE_NS):
                expected = set(ranks)
            if why := self._why_partial(parts, changed, expected - finished):
                reasons[changed[0]] = why
        self.hold(reasons)

    def _why_partial(self, parts: _Parts, changed: list[str], expected: set[int]) -> str | None:
        if changed[0].endswith(".distcp") and not self._has_metadata(parts):
            return "torch.distributed.checkpoint has not written its .metadata"
        # A folder of its own tells one save from the next. Otherwise only their times do.
        is_own_folder = self.names.named_folder(changed[0]) and not self.present.keys() & changed
        for rank in sorted(expected):
            if not any(is_own_folder or self._is_new(path) for path in parts.get(rank, ())):
                return f"rank {rank} has not written its part"
        if is_own_folder and _NUMBER.search(self.names.group(changed[0])):
            return None
        times = {rank: max(map(self._written_ns, parts[rank])) for rank in expected}
        if len(times) < 2 or all(self._followed_its_signal(*each) for each in times.items()):
            return None
        spread = max(times.values()) - min(times.values())
        if _SETTLING_FACTOR * spread > self._age_ns(changed):
            return f"rank {min(times, key=times.__getitem__)} may not have written its part"
        return None

    def _has_metadata(self, parts: _Parts) -> bool:
        """One rank writes that file last, once all have written their shards."""
        path = f"{parent_of(split_rank(next(iter(parts.values()))[0])[1])}/.metadata"
        info, own = self.found.get(path), parts.get(self._merged.ranks.get(path, 0), ())
        return bool(info and all(self.found[p].modified_ns <= info.modified_ns for p in own))

    def _is_new(self, path: str) -> bool:
        return self.found[path] != self.present.get(path)

    def _written_ns(self, path: str) -> int:
        """By the head's clock."""
        each = self._listings.get(self._merged.ranks[path])
        return self.found[path].modified_ns + (each.behind_ns if each else 0)

    def _age_ns(self, paths: list[str]) -> int:
        """From the last write to now, or to when the first of the tasks was cut off."""
        listings = self._listings.values()
        ends = [each.listing.at_ns + each.behind_ns for each in listings if not each.succeeded]
        return min(ends, default=_FIRST_SAVE_NS * 10**9) - max(map(self._written_ns, paths))

    def _followed_its_signal(self, rank: int, written_ns: int) -> bool:
        each = self._listings.get(rank)
        signals = each.listing.signalled_ns if each else []
        return bool(each and signals and written_ns > min(signals) + each.behind_ns)


def _as_one(listings: list[RankListing], merged: Merged) -> Listing:
    whole = Listing(merged.found, incomplete=any(each.listing.incomplete for each in listings))
    for each in listings:
        for path, why in each.listing.problems.items():
            whole.problems[of_rank(each.rank, path) if each.rank else path] = why
        whole.elsewhere += [name for name in each.listing.elsewhere if name not in whole.elsewhere]
    return whole
