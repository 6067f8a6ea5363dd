"""Bringing an attempt's outputs from its nodes into the run folder. Every step may be repeated."""

from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from functools import partial

from anyio.to_thread import run_sync

from fetchml_ray.content.bucket import Bucket
from fetchml_ray.driver.data.changes import Changes
from fetchml_ray.driver.data.ranks import RankListing, Version, merge
from fetchml_ray.driver.data.receive import Receiver
from fetchml_ray.driver.data.shards import GangChanges
from fetchml_ray.driver.data.sources import Source, hash_alike
from fetchml_ray.driver.metrics import Metrics
from fetchml_ray.driver.tasks import together
from fetchml_ray.model.outputs import RANKS, Listing, Outputs, of_rank, split_rank
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.protocol import calls
from fetchml_ray.store.archive import belongs_in_storage, place_of_files
from fetchml_ray.store.incoming import Incoming
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system.scan import FILE, LINK
from fetchml_ray.system.text import printable
from fetchml_ray.system.units import counted


@dataclass
class Collected:
    problems: dict[str, str] = field(default_factory=dict)
    """By path, why a file is missing or out of date."""
    retry: bool = False
    """The node still has something that the head does not."""
    lost: list[int] = field(default_factory=list)
    """The ranks whose nodes are away."""
    hashes: dict[str, str] = field(default_factory=dict)
    """Of the files that were compared with the node's."""
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Synced:
    held: dict[str, str]
    """By path, why a change was left out."""
    new_checkpoint: bool
    stored: int | None
    """Stands for what the nodes listed, if the run folder now has all of that."""


@dataclass(frozen=True)
class Collector:
    """Moves the files of one attempt."""

    sources: list[Source]
    """Those of its tasks whose nodes are there."""
    number: int
    spec: JobSpec
    run: RunFolder
    bucket: Bucket | None
    """The job's place in object storage, if its files go there."""
    metrics: Metrics
    hashes: dict[Version, str]
    """Of files that several ranks may have the same of. They last from one sync to the next."""

    async def sync(
        self, min_free_disk: int, wait_for_new: bool, stored: int | None
    ) -> Synced | None:
        """Copies what the running job has finished writing. Returns None if it is ending.

        `stored` is from the last sync. If the nodes list the same again, there is nothing to do.
        """
        listings = await together(partial(each.listing, False) for each in self.sources)
        # A file that it has closed may be cut short, which only `collect` can tell.
        if any(each.listing.ending for each in listings):
            return None
        if (listed := _fingerprint(listings)) == stored:
            return Synced({}, False, stored)
        changes, incoming, receiver = await self._compare(listings)
        await run_sync(changes.hold_unfinished, wait_for_new)
        logs, others = await run_sync(changes.logs_and_others)
        if others:
            others = await self._fill_outboxes(changes, receiver, others, min_free_disk)
        copied = list(others)
        logs = await self._upload(receiver, incoming.run, logs, from_outbox=False)
        others = await self._upload(receiver, incoming.run, others, from_outbox=True)
        await run_sync(incoming.prepare, logs | others)
        logs = await receiver.extend_logs(logs, changes.present)
        await receiver.copy(logs, from_outbox=False)
        await receiver.fetch(others, from_outbox=True)
        await receiver.check(others, from_outbox=True)
        await run_sync(changes.hold, receiver.failed)
        await self._commit(changes, incoming, receiver, logs | others)
        for source in self.sources if copied else ():
            await source.node.call(calls.FillOutbox(source.folder, {}, 0))
        held = changes.listing.problems | changes.held | receiver.failed
        is_new = any(path not in held and changes.names.is_checkpoint(path) for path in copied)
        return Synced(held, is_new, None if held else listed)

    async def collect(self) -> Collected:
        """Brings in all that the ended attempt has left, durably."""
        listings = await together(partial(each.listing, True) for each in self.sources)
        changes, incoming, receiver = await self._compare(listings)
        await run_sync(changes.hold_cut_short, self.sources[0].exit_code)
        listing = changes.listing
        cut_short, collected = dict(changes.held), Collected(dict(listing.problems))
        if cut_short:
            held = (
                (changes.ranks.get(p, 0), p, i) for p, i in listing.found.items() if p in cut_short
            )
            kept = await self._set_aside(held)
            collected.problems, collected.retry = collected.problems | kept.failed, kept.retry
            collected.notices.append(self._cut_short_notice(cut_short))
        unstarted = {each.rank for each in listings if each.listing.unstarted}
        await self._take_all(changes, incoming, receiver, unstarted)
        await run_sync(self.run.make_durable, self.number)
        unread = {changes.ranks.get(path, 0) for path in receiver.failed if not receiver.retry}
        for source, each in zip(self.sources, listings, strict=True):
            if each.listing.incomplete or source.rank in unread:
                collected.notices.append(
                    f"some files of attempt {self.number} could not be collected; look in "
                    f"{source.folder} on {source.node.name}, which `fetchml rm` deletes"
                )
        if own := [
            p for p in changes.ranks if p.startswith(RANKS) and changes.found[p].kind == FILE
        ]:
            collected.notices.append(
                "where ranks wrote different files of one name, the lowest rank's has that name "
                f"and the others are under {RANKS}/, such as {printable(min(own))}"
            )
        if listing.elsewhere:
            collected.notices.append(
                f"what it wrote to {printable(', '.join(listing.elsewhere))} is not kept; write "
                "to $FETCH_ML_RESULTS_DIR or inside its own folder to keep a file"
            )
        collected.problems |= receiver.failed
        collected.retry |= receiver.retry
        collected.hashes = {} if receiver.failed else receiver.hashes
        return collected

    async def recover(self) -> tuple[int, bool]:
        """Keeps, apart, what a lost attempt wrote and the run folder lacks.

        Returns the number of files, and whether all have arrived that can.
        """
        (source,) = self.sources
        listed = await source.listing(ended=True)
        own = {} if listed.listing.unstarted else listed.own()
        index = await run_sync(self.run.read_index)
        known = {
            split_rank(path)[1]: info
            for path, info in index.outputs.items()
            if index.rank_of(path) == source.rank
        }
        lacking = [
            (source.rank, path, info)
            for path, info in own.items()
            if info.kind == FILE and info != known.get(path)
        ]
        return len(lacking), not (lacking and (await self._set_aside(lacking)).retry)

    async def _compare(self, listings: list[RankListing]) -> tuple[Changes, Incoming, Receiver]:
        incoming = Incoming(self.run)
        if self.spec.is_gang:  # What is stored of a rank that is left out stays as it is.
            listings = [each for each in listings if not each.listing.unstarted]

        def compare() -> Changes:
            present = _present(incoming)
            if not self.spec.is_gang:
                return Changes(self.spec, listings[0].listing, present)
            index = self.run.read_index()
            listed = {path: info for path, info in index.outputs.items() if info.kind != FILE}
            merged = merge(listings, index._replace(outputs=listed | present), self.hashes)
            return GangChanges(self.spec, listings, merged, present)

        if self.spec.is_gang:
            await hash_alike(self.sources, listings, self.hashes)
        changes = await run_sync(compare)
        return changes, incoming, Receiver(self.sources, changes.ranks, incoming, self.metrics)

    async def _fill_outboxes(
        self, changes: Changes, receiver: Receiver, files: Outputs, min_free_disk: int
    ) -> Outputs:
        """Returns the versions to fetch. A file on its own may be newer than was listed."""
        reasons = {}

        async def fill(source: Source, own: Outputs) -> None:
            copied = await source.node.call(calls.FillOutbox(source.folder, own, min_free_disk))
            for path, version in copied.items():
                if isinstance(version, str):
                    reasons[path] = version
                elif version != files[path] and changes.names.group(path) != path:
                    reasons[path] = "its folder is still being written"
                else:
                    changes.found[path] = version

        await receiver.at_each_source(files, fill)
        await run_sync(changes.hold, reasons)
        return {path: changes.found[path] for path in files if path not in changes.held}

    async def _upload(
        self, receiver: Receiver, run: RunFolder, files: Outputs, from_outbox: bool
    ) -> Outputs:
        """Sends to object storage those files that belong there, and returns the others."""
        going = {path: info for path, info in files.items() if belongs_in_storage(path)}
        if not (self.bucket and going):
            return files
        await run_sync(self.run.note_place, self.bucket.address)
        await receiver.upload(going, from_outbox, place_of_files(self.bucket, self.run, run))
        return {path: info for path, info in files.items() if path not in going}

    async def _set_aside(self, versions: Iterable[Version]) -> Receiver:
        """There rank 0's files have their own names, and all others' are under `ranks/`."""
        found, ranks = {}, {}
        for rank, path, info in versions:
            if info.kind in (FILE, LINK):
                inner = split_rank(path)[1]
                place = of_rank(rank, inner) if rank else inner
                found[place], ranks[place] = info, rank
        aside = self.run.recovered(self.number)
        incoming = Incoming(aside)
        changes = await run_sync(lambda: Changes(self.spec, Listing(found), _present(incoming)))
        receiver = Receiver(self.sources, ranks, incoming, self.metrics)
        changes.found = changes.present | found
        await self._take_all(changes, incoming, receiver)
        await run_sync(aside.make_durable, self.number)
        return receiver

    async def _take_all(
        self,
        changes: Changes,
        incoming: Incoming,
        receiver: Receiver,
        unstarted: AbstractSet[int] = frozenset(),
    ) -> None:
        listed = changes.listing.found
        there = {source.rank for source in self.sources} - unstarted
        kept = {
            path: info
            for path, info in listed.items()
            if info.kind == FILE
            and path not in changes.held
            and (path not in changes.ranks or changes.ranks[path] in there)
        }
        kept = await self._upload(receiver, incoming.run, kept, from_outbox=False)
        files = {path: info for path, info in changes.files().items() if path in kept}
        await run_sync(incoming.prepare, files)
        await receiver.fetch(files, from_outbox=False)
        await receiver.check(kept, from_outbox=False)
        if receiver.retry:
            await run_sync(changes.hold, receiver.failed)
        else:  # The rest of a checkpoint that will never be whole is still worth keeping.
            changes.held |= receiver.failed
        await self._commit(changes, incoming, receiver, files)

    async def _commit(
        self, changes: Changes, incoming: Incoming, receiver: Receiver, fetched: Outputs
    ) -> None:
        drafts = {
            p: info for p, info in (fetched | receiver.again).items() if p not in changes.held
        }
        objects = {p: address for p, address in receiver.objects.items() if p not in changes.held}
        ranks = {path: rank for path, rank in changes.ranks.items() if path not in changes.held}
        errors = await run_sync(lambda: incoming.commit(changes.outcome(), drafts, objects, ranks))
        for path, error in errors.items():
            receiver.fail(path, error)

    def _cut_short_notice(self, held: dict[str, str]) -> str:
        path, why = next(iter(held.items()))
        more = f" and {counted(len(held) - 1, 'more path')}" if len(held) > 1 else ""
        return (
            f"attempt {self.number} may have left {printable(path)}{more} half-written ({why}), so "
            f"that is in recovered/attempt-{self.number}, and the last whole version stands, if any"
        )


def _fingerprint(listings: list[RankListing]) -> int:
    """A hash takes no memory, however many files a job has."""
    return hash(
        tuple(
            (
                *(each.rank, each.succeeded, each.listing.unstarted, bool(each.listing.problems)),
                *map(frozenset, (each.listing.found.items(), each.listing.writing)),
            )
            for each in listings
        )
    )


def _present(incoming: Incoming) -> Outputs:
    incoming.run.create()
    incoming.finish_commit()
    return incoming.present()
