"""What members upload. Each sends a file once even if it is stored, to show that they have it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from anyio.to_thread import run_sync

from fetchml_ray.content.blobs import CHANGED, BlobStore, WrongHash
from fetchml_ray.content.pack import unpack
from fetchml_ray.driver.data.content import ContentStore
from fetchml_ray.model.errors import Forbidden
from fetchml_ray.model.settings import Settings
from fetchml_ray.system.files import make_durable, remove_tree
from fetchml_ray.system.units import KB, format_size

_SENT = ".sent"
_DAY_S = 86400
_LEAST_COUNTED = 4 * KB
"""What even an empty file takes on the disk."""


class Uploads:
    """A member's blobs arrive in a folder of their own, where each leaves an empty `.sent` file."""

    def __init__(self, root: Path, content: ContentStore, settings: Callable[[], Settings]) -> None:
        self._root, self._content, self._settings = root, content, settings
        self._today: dict[str, int] = defaultdict(int)
        self._day = 0.0

    def not_sent(self, user: str, digests: Iterable[str]) -> list[str]:
        own = self._arrivals(user)
        return [each for each in digests if not own.path(each).with_suffix(_SENT).exists()]

    async def begin(self, user: str, digests: list[str]) -> list[str]:
        """Returns those to send, which says nothing about what others have stored."""
        unsent = await run_sync(self.not_sent, user, digests)
        wanted = {*unsent, *await self._content.begin_upload(digests)}
        return [each for each in dict.fromkeys(digests) if each in wanted]

    def partial(self, user: str, digests: list[str]) -> dict[str, int]:
        return self._arrivals(user).partial(digests)

    async def receive(self, user: str, pack: BinaryIO) -> None:
        own = self._arrivals(user)

        def admit(size: int) -> None:
            self._content.require_room(size)
            self._count(user, max(size, _LEAST_COUNTED))

        await run_sync(unpack, pack, own, admit, lambda digest: self._take_in(own, digest))

    async def forget(self, user: str) -> None:
        await run_sync(remove_tree, self._root / user)

    async def trim(self) -> None:
        """Removes the marks of content that is gone, and uploads that were cut off a day ago."""
        if self._root.exists():
            await run_sync(self._trim)

    def _trim(self) -> None:
        for file in self._root.glob("*/*/*"):
            with suppress(FileNotFoundError):
                if file.suffix == _SENT:
                    is_useless = self._content.blobs.size(file.stem) is None
                else:
                    is_useless = time.time() - file.stat().st_mtime > _DAY_S
                if is_useless:
                    file.unlink()

    def _arrivals(self, user: str) -> BlobStore:
        return BlobStore(self._root / user)

    def _take_in(self, own: BlobStore, digest: str) -> None:
        arrived, stored = own.path(digest), self._content.blobs.path(digest)
        try:
            if self._content.blobs.size(digest) is None:
                stored.parent.mkdir(parents=True, exist_ok=True)
                make_durable([arrived.replace(stored).parent])
            else:
                arrived.unlink()
        except FileNotFoundError:  # No byte of it came, or another upload of theirs was quicker.
            if not arrived.with_suffix(_SENT).exists():
                raise WrongHash(CHANGED) from None
        arrived.with_suffix(_SENT).touch()
        self._content.offload(digest)

    def _count(self, user: str, size: int) -> None:
        if (day := time.time() // _DAY_S) != self._day:
            self._day, self._today = day, defaultdict(int)
        if self._today[user] + size > (limit := self._settings().members.max_upload_per_day):
            raise Forbidden(
                f"this would take your uploads today over {format_size(limit)} "
                "(members.max_upload_per_day); go on after midnight UTC, or ask an admin"
            )
        self._today[user] += size
