"""Routes that take in code and data, by hash."""

import asyncio
import io
import time
from typing import Any

from aiohttp import web
from pydantic import Field

from fetchml_ray.api.requests import body, context_of
from fetchml_ray.content.pack import unpack
from fetchml_ray.control.disk import check_room
from fetchml_ray.model.strict import Document
from fetchml_ray.system.units import MB

routes = web.RouteTableDef()
_MAX_UPLOADS = 256


class _Digests(Document):
    digests: list[str] = Field(min_length=1)


@routes.get("/v1/limits")
async def limits(request: web.Request) -> web.Response:
    return web.json_response(
        context_of(request).settings.model_dump(include={"max_code_size", "max_snapshot_size"})
    )


@routes.post("/v1/content/missing")
async def missing(request: web.Request) -> web.Response:
    """The last hash is that of the tree. `gc` leaves them all alone until it is submitted."""
    digests, context = (await body(request, _Digests)).digests, context_of(request)
    async with context.admitting.together():
        while len(context.uploading) >= _MAX_UPLOADS:
            del context.uploading[next(iter(context.uploading))]
        context.uploading[digests[-1]] = time.monotonic(), set(digests)
        return web.json_response(await asyncio.to_thread(context.content.missing, digests))


@routes.post("/v1/content")
async def upload(request: web.Request) -> web.Response:
    context = context_of(request)
    stream = io.BufferedReader(_Incoming(request), MB)

    def admit(size: int) -> None:
        check_room(context.home, context.settings, size)

    await asyncio.to_thread(unpack, stream, context.content, admit)
    return web.json_response({})


class _Incoming(io.RawIOBase):
    """A request's body, for reading from another thread."""

    def __init__(self, request: web.Request) -> None:
        self._content, self._loop = request.content, asyncio.get_running_loop()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        reading = self._content.read(len(buffer))
        data = asyncio.run_coroutine_threadsafe(reading, self._loop).result(timeout=300)
        buffer[: len(data)] = data
        return len(data)
