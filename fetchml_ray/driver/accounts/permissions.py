"""Which jobs and content a member may read, change or enter. An admin may do all of it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
from anyio.to_thread import run_sync

from fetchml_ray.driver.data.content import ContentStore
from fetchml_ray.driver.data.uploads import Uploads
from fetchml_ray.model.caller import Caller
from fetchml_ray.model.errors import Forbidden, NotFound, Refused
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.states import State, is_sweep, titled
from fetchml_ray.protocol import http
from fetchml_ray.protocol.submission import Entry
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.store.search import is_content_of_readable_job

S = TypeVar("S", bound=http.Summary)


@dataclass(frozen=True)
class Permissions:
    ledger: Ledger
    content: ContentStore
    uploads: Uploads

    def readable(self, caller: Caller, prefix: str) -> str:
        """The whole id of a job or sweep, unless it is another user's private one."""
        id = self.ledger.resolve(prefix)
        if caller.is_member and not caller.may_read((job := self.record_of(id)).user, job.private):
            raise Forbidden(f"{titled(id)} is private to {job.user}")
        return id

    def redact(self, caller: Caller, summaries: Iterable[S]) -> list[S]:
        """Blanks the name, tags, parameters and metrics of the jobs that the caller may not read."""
        return [
            each if caller.may_read(each.user, each.private) else _redacted(each)
            for each in summaries
        ]

    async def require_own(self, caller: Caller, ids: list[str], verb: str) -> None:
        """Raises Forbidden if the caller is a member, and one of these whole ids is not theirs."""
        for at, id in enumerate(ids if caller.is_member else (), 1):
            owner = self.record_of(id).user if is_sweep(id) else self.ledger.owner(id)
            _require_owner(caller, id, owner, verb)
            if not at % 200:
                await anyio.sleep(0)

    def require_own_and_confined(self, caller: Caller, id: str, verb: str) -> None:
        """A job under a member's name may be from before their account, and run with no sandbox."""
        if caller.is_member:
            job = self.record_of(id)
            _require_owner(caller, id, job.user, verb)
            if not job.confined:
                raise Forbidden(
                    f"{titled(id)} was not submitted with a member's token, so only an admin may "
                    f"{verb} it; start it anew with yours"
                )

    async def require_sources(self, caller: Caller, entries: Iterable[Entry]) -> None:
        """Refuses content that a member has not uploaded, unless it is of a job that they may read."""
        if not caller.member:
            return
        allowed: set[str | None] = {None}
        for entry in entries:
            if entry.rerun_of:
                old = self.record_of(self.readable(caller, entry.rerun_of))
                allowed |= {
                    old.code.tree,
                    old.code.repository,
                    old.snapshot.id if old.snapshot else None,
                }
            repository = entry.git.repository if entry.git else None
            for tree in {entry.tree, entry.snapshot, repository} - allowed:
                if tree and not await self._has_sent(caller.member, tree):
                    raise NotFound(f"the content {tree[:12]} is not stored; submit again")
                allowed.add(tree)
            if not entry.snapshot and (short := entry.spec.snapshot and entry.spec.snapshot.id):
                entry.snapshot = await self._snapshot(caller.member, short)

    def record_of(self, id: str) -> Manifest:
        return self.ledger.job_or_sweep(id).manifest

    async def _has_sent(self, user: str, id: str) -> bool:
        if self.uploads.not_sent(user, [id]):
            return False
        files = [item.content for _, item in (await self.content.tree(id)).files()]
        return not await run_sync(self.uploads.not_sent, user, files)

    async def _snapshot(self, user: str, prefix: str) -> str:
        def is_of_a_job(id: str) -> bool:
            with self.ledger.reader() as db:
                return is_content_of_readable_job(db, id, user)

        id = self.content.blobs.complete(prefix)
        if not (id and (await self._has_sent(user, id) or await run_sync(is_of_a_job, id))):
            raise Refused(
                f"there is no snapshot {prefix}; `fetchml show` gives a job's snapshot id"
            )
        return id


def _redacted(summary: S) -> S:
    # Any other message may quote its log, its build or its image.
    is_about_the_queue = summary.state is State.QUEUED and (summary.message or "").startswith(
        ("waiting", "held")
    )
    message = summary.message if is_about_the_queue else None
    blank: dict[str, Any] = {
        "name": "",
        "message": message,
        "params": {},
        "metrics": {},
        "tags": [],
    }
    return summary.model_copy(update={k: v for k, v in blank.items() if hasattr(summary, k)})


def _require_owner(caller: Caller, id: str, owner: str, verb: str) -> None:
    if owner != caller.user:
        raise Forbidden(f"{titled(id)} belongs to {owner}, and only an admin may {verb} it")
