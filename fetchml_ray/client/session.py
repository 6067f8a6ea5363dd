"""A command that runs inside a job, or a connection to one of its ports. It loads no models."""

import os
import threading
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from fetchml_ray.client.connection import Connection, user_name
from fetchml_ray.client.following import job_path
from fetchml_ray.model.errors import FetchError
from fetchml_ray.system.units import MB

_POLL_S = 15

Terminal = dict[str, Any]
"""Its `rows`, `columns` and `name`."""


class Session:
    def __init__(
        self, connection: Connection, job: str, rank: int, leaving: bool = False, **opening: Any
    ) -> None:
        """With `leaving`, an interactive job ends with this session."""
        self._connection, self._path = connection, f"{job_path(job)}/session"
        self._names: dict[str, Any] = {"session": os.urandom(8).hex(), "rank": rank}
        self._names["attempt"] = self._post("open", user=user_name(), **opening)["attempt"]
        self._leaving, self._fed = leaving, 0
        self.exit_code: int | None = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(FetchError):  # The node ends it once nobody reads it.
            self._post("end", leaving=self._leaving)

    def feed_from(self, chunks: Iterable[bytes], then_end: bool = True) -> None:
        """Sends these in the background, and then the end of its input."""

        def feed() -> None:
            with suppress(FetchError, OSError):  # `output` tells what has become of it.
                for data in chunks:
                    self._feed(data)
                if then_end:
                    self._post("feed", offset=self._fed, last=True)

        threading.Thread(target=feed, daemon=True).start()

    def resize(self, terminal: Terminal) -> None:
        with suppress(FetchError):
            self._post("feed", offset=0, terminal=terminal)

    def output(self) -> Iterator[tuple[int, bytes]]:
        """Each piece with 1 for standard output or 2 for standard error, until it exits."""
        offset = 0
        while self.exit_code is None:
            found = self._post("read", offset=offset, timeout=_POLL_S)
            offset, self.exit_code = offset + len(found["chunks"]), found["exit_code"]
            yield from ((stream, b64decode(data)) for stream, data in found["chunks"])

    def _feed(self, data: bytes) -> None:
        while data:
            encoded = b64encode(data[:MB]).decode()
            taken = self._post("feed", offset=self._fed, data=encoded)["offset"]
            data, self._fed = data[taken - self._fed :], taken

    def _post(self, step: str, **body: Any) -> Any:
        return self._connection.post(f"{self._path}/{step}", step == "read", **self._names, **body)


def chunks_of(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(lambda: read(MB), b"")
