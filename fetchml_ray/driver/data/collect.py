"""Bringing an attempt's outputs from its node into the run folder. Every step may be repeated."""

from dataclasses import dataclass, field
from pathlib import Path

from anyio.to_thread import run_sync

from fetchml_ray.content.bucket import Bucket
from fetchml_ray.driver.data.changes import Changes
from fetchml_ray.driver.data.receive import Receiver
from fetchml_ray.driver.metrics import Metrics
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.model.outputs import Listing, Outputs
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
    node_lost: bool = False
    hashes: dict[str, str] = field(default_factory=dict)
    """Of the files that were compared with the node's."""
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Synced:
    held: dict[str, str]
    """By path, why a change was left out."""
    new_checkpoint: bool


@dataclass(frozen=True)
class Collector:
    """Moves the files of one attempt."""

    node: Node
    folder: Path
    number: int
    spec: JobSpec
    run: RunFolder
    bucket: Bucket | None
    """The job's place in object storage, if its files go there."""
    metrics: Metrics

    async def sync(self, min_free_disk: int, wait_for_new: bool) -> Synced | None:
        """Copies what the running job has finished writing. Returns None if it is ending."""
        listing = await self.node.call(calls.ListOutputs(self.folder, ended=False))
        # A file that it has closed may be cut short, which only `collect` can tell.
        if listing.ending:
            return None
        changes, incoming, receiver = await self._begin(self.run, listing)
        await run_sync(changes.hold_unfinished, wait_for_new)
        logs, others = await run_sync(changes.logs_and_others)
        if others:
            others = await self._fill_outbox(changes, others, min_free_disk)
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
        if copied:
            await self.node.call(calls.FillOutbox(self.folder, {}, 0))
        held = listing.problems | changes.held | receiver.failed
        return Synced(
            held, any(path not in held and changes.names.is_checkpoint(path) for path in copied)
        )

    async def collect(self, exit_code: int | None) -> Collected:
        """Brings in all that the ended attempt has left, durably."""
        listing = await self.node.call(calls.ListOutputs(self.folder, ended=True))
        changes, incoming, receiver = await self._begin(self.run, listing)
        await run_sync(changes.hold_cut_short, exit_code)
        cut_short, collected = dict(changes.held), Collected(dict(listing.problems))
        if cut_short:
            kept = await self._set_aside({p: i for p, i in listing.found.items() if p in cut_short})
            collected.problems, collected.retry = collected.problems | kept.failed, kept.retry
            collected.notices.append(self._cut_short_notice(cut_short))
        await self._take_all(changes, incoming, receiver)
        await run_sync(self.run.make_durable, self.number)
        if listing.incomplete or (receiver.failed and not receiver.retry):
            collected.notices.append(
                f"some files of attempt {self.number} could not be collected; look in {self.folder} "
                f"on {self.node.name}, which `fetchml rm` deletes"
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
        listing = await self.node.call(calls.ListOutputs(self.folder, ended=True))
        known = await run_sync(self.run.outputs)
        lacking = {p: i for p, i in listing.found.items() if i.kind == FILE and i != known.get(p)}
        return len(lacking), not (lacking and (await self._set_aside(lacking)).retry)

    async def _begin(self, run: RunFolder, listing: Listing) -> tuple[Changes, Incoming, Receiver]:
        incoming = Incoming(run)

        def compare() -> Changes:
            run.create()
            incoming.finish_commit()
            return Changes(self.spec, listing, incoming.present())

        receiver = Receiver(self.node, self.folder, incoming, self.metrics)
        return await run_sync(compare), incoming, receiver

    async def _fill_outbox(self, changes: Changes, files: Outputs, min_free_disk: int) -> Outputs:
        """Returns the versions to fetch. A file on its own may be newer than was listed."""
        copied = await self.node.call(calls.FillOutbox(self.folder, files, min_free_disk))
        reasons = {}
        for path, version in copied.items():
            if isinstance(version, str):
                reasons[path] = version
            elif version != files[path] and changes.names.group(path) != path:
                reasons[path] = "its folder is still being written"
            else:
                changes.found[path] = version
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

    async def _set_aside(self, outputs: Outputs) -> Receiver:
        found = {path: info for path, info in outputs.items() if info.kind in (FILE, LINK)}
        aside = self.run.recovered(self.number)
        changes, incoming, receiver = await self._begin(aside, Listing(found))
        changes.found = changes.present | found
        await self._take_all(changes, incoming, receiver)
        await run_sync(aside.make_durable, self.number)
        return receiver

    async def _take_all(self, changes: Changes, incoming: Incoming, receiver: Receiver) -> None:
        listed = changes.listing.found
        kept = {p: i for p, i in listed.items() if i.kind == FILE and p not in changes.held}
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
        errors = await run_sync(lambda: incoming.commit(changes.outcome(), drafts, objects))
        for path, error in errors.items():
            receiver.fail(path, error)

    def _cut_short_notice(self, held: dict[str, str]) -> str:
        path, why = next(iter(held.items()))
        more = f" and {counted(len(held) - 1, 'more path')}" if len(held) > 1 else ""
        return (
            f"attempt {self.number} may have left {printable(path)}{more} half-written ({why}), so "
            f"that is in recovered/attempt-{self.number}, and the last whole version stands, if any"
        )
