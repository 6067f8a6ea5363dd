"""The head's store of code, data and locks, and the leases that keep `gc` away from them."""

import re
import shutil
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import BinaryIO

import anyio
from anyio.to_thread import run_sync
from cachetools import TTLCache

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.pack import unpack
from fetchml_ray.content.tree import Tree, digests_in, read_tree
from fetchml_ray.driver.log import log
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Settings
from fetchml_ray.store.ledger import Ledger
from fetchml_ray.system.files import read_range
from fetchml_ray.system.units import MB, format_size

_MAX_UPLOADS = 256
_UPLOAD_TIMEOUT_S = 6 * 3600


class ContentStore:
    def __init__(self, home: Home, ledger: Ledger, settings: Callable[[], Settings]) -> None:
        self._home, self._ledger, self._settings = home, ledger, settings
        self.blobs = BlobStore(home.content)
        self._read_tree = lru_cache(maxsize=8)(partial(read_tree, self.blobs))
        self._collecting = anyio.Lock()
        self._leases: list[tuple[Collection[str], Collection[str]]] = []
        self._uploads: TTLCache[str, set[str]] = TTLCache(_MAX_UPLOADS, _UPLOAD_TIMEOUT_S)
        """By tree, what a client has asked about and not yet submitted."""

    async def tree(self, id: str) -> Tree:
        return await run_sync(self._read_tree, id)

    @asynccontextmanager
    async def lease(
        self, trees: Collection[str] = (), blobs: Collection[str] = ()
    ) -> AsyncIterator[None]:
        """Keeps these trees with their files, and these blobs, until a record names them."""
        async with self._collecting:
            self._leases.append((trees, blobs))
        try:
            yield
        finally:
            self._leases.remove((trees, blobs))

    async def begin_upload(self, digests: list[str]) -> list[str]:
        """Returns those that are missing. All are kept until their tree, the last, is submitted."""
        async with self._collecting:
            self._uploads[digests[-1]] = set(digests)
        return await run_sync(self.blobs.missing, digests)

    async def receive(self, pack: BinaryIO) -> None:
        await run_sync(unpack, pack, self.blobs, self.require_room)

    def end_uploads(self, trees: Collection[str]) -> None:
        for tree in trees:
            self._uploads.pop(tree, None)

    def require_room(self, incoming: int = 0) -> None:
        """Refuses new work before the home's disk fills up."""
        free, least = shutil.disk_usage(self._home.path).free, self._settings().min_free_disk
        if free - incoming < least:
            raise Refused(
                f"the disk under {self._home.path} is full: {format_size(free)} is free, and new jobs "
                f"must leave {format_size(least)} (min_free_disk). Free some space."
            )

    async def collect_garbage(self) -> int:
        """Removes what no kept job needs for a rerun, and nobody has leased. Returns the bytes freed."""
        async with self._collecting:
            unsure = await self._named_by_unknown_runs()
            trees, locks = self._ledger.content_in_use()
            keep = locks.union(*self._uploads.values(), *(blobs for _, blobs in self._leases))
            trees = trees.union(*(leased for leased, _ in self._leases))
            unsure |= self._ledger.damaged.digests()
            keep |= unsure | await run_sync(digests_in, self.blobs, trees)
            keep |= await run_sync(self._files_of_any_trees, unsure)
            return await run_sync(self.blobs.keep_only, keep)

    async def _named_by_unknown_runs(self) -> set[str]:
        """The hashes in the manifests of run folders that the ledger lacks, as an old copy would."""
        folders = await run_sync(lambda: list(self._home.runs.glob("*")))
        known = self._ledger.ids()
        unknown = [folder for folder in folders if folder.name not in known]
        if unknown:
            log.warning("the ledger lacks %d run folders, such as %s", len(unknown), unknown[0])
        texts = [await run_sync(read_range, each / "manifest.json", 0, MB) for each in unknown]
        return {found.decode() for text in texts for found in re.findall(rb"[0-9a-f]{64}", text)}

    def _files_of_any_trees(self, digests: set[str]) -> set[str]:
        files: set[str] = set()
        for digest in digests:
            with suppress(Refused):  # It is no tree.
                files |= digests_in(self.blobs, [digest])
        return files
