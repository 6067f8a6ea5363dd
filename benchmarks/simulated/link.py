"""Pickled calls over a Unix socket, in the place of Ray's transport."""

import asyncio
import itertools
import os
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fetchml_ray.model.errors import FetchError


def exit_with_benchmark() -> None:
    """The benchmark holds this process's standard input open for as long as it lives."""
    asyncio.get_running_loop().add_reader(0, os._exit, 1)


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(4, "big") + data)


async def _receive(reader: asyncio.StreamReader) -> Any:
    size = int.from_bytes(await reader.readexactly(4), "big")
    return pickle.loads(await reader.readexactly(size))


class Link:
    """The calling end. Any number of calls may be under way."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer, self._numbers = writer, itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._reading = asyncio.ensure_future(self._read(reader))

    @classmethod
    async def to(cls, socket: Path) -> "Link":
        return cls(*await asyncio.open_unix_connection(socket))

    async def call(self, method: str, *arguments: object) -> Any:
        number = next(self._numbers)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        _send(self._writer, (number, method, arguments))
        try:
            return await answer
        finally:
            del self._waiting[number]

    def close(self) -> None:
        self._reading.cancel()
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        while True:
            number, value = await _receive(reader)
            if (answer := self._waiting.get(number)) and not answer.done():
                (answer.set_exception if isinstance(value, Exception) else answer.set_result)(value)


async def serve(socket: Path, handle: Callable[..., Awaitable[object]]) -> None:
    """Answers each call with what `handle(method, *arguments)` returns or raises."""
    exit_with_benchmark()
    answering: set[asyncio.Task[None]] = set()

    async def answer(send: Callable[[object], None], number: int, method: str, given: Any) -> None:
        try:
            send((number, await handle(method, *given)))
        except FetchError as error:
            send((number, error))

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                task = asyncio.create_task(answer(partial(_send, writer), *await _receive(reader)))
                answering.add(task)
                task.add_done_callback(answering.discard)
        writer.close()

    await (await asyncio.start_unix_server(connected, socket)).serve_forever()
