"""Routes that hand out a job's log and files. No path that they are given is ever followed."""

import asyncio
from collections.abc import Callable
from typing import Literal

from aiohttp import web
from pydantic import Field

from fetchml_ray.api.requests import DRIVER, context_of, job_of, query
from fetchml_ray.content.tree import is_relative
from fetchml_ray.model.errors import NotFound
from fetchml_ray.model.strict import Document
from fetchml_ray.store.runs import Log
from fetchml_ray.system.scan import FILE, read_beneath, scan_folder
from fetchml_ray.system.units import MB

routes = web.RouteTableDef()


class _Range(Document):
    stream: Literal["job", "build"] = "job"
    offset: int = 0
    """Below zero, it counts from the end."""
    end: int | None = Field(None, ge=0)


class _File(Document):
    path: str


@routes.get("/v1/jobs/{id}/log")
async def log(request: web.Request) -> web.StreamResponse:
    asked, context, job = query(request, _Range), context_of(request), job_of(request)
    run, attempts = context.run_folder(job), len(context.ledger.get(job).manifest.attempts)
    source = run.log(attempts) if asked.stream == "job" else Log([run.build_log])
    start, end, _ = slice(asked.offset, asked.end).indices(source.size)
    return await _send(request, source.read, start, end)


@routes.get("/v1/jobs/{id}/files")
async def listing(request: web.Request) -> web.Response:
    driver, job = request.app[DRIVER], job_of(request)
    await driver.crew.mirrors.sync(job)
    scan = await asyncio.to_thread(scan_folder, driver.context.run_folder(job).path)
    return web.json_response(
        {path: o for path, o in scan.found.items() if not path.startswith(".")}
    )


@routes.get("/v1/jobs/{id}/file")
async def file(request: web.Request) -> web.StreamResponse:
    path, run = query(request, _File).path, context_of(request).run_folder(job_of(request))
    try:
        found = read_beneath(run.path, path, 0, 0)[1] if is_relative(path) else None
    except (OSError, UnicodeError):
        found = None
    if not found or found.kind != FILE:
        raise NotFound(f"job {run.path.name} has no file {path!r:.200}")
    return await _send(
        request, lambda at, size: read_beneath(run.path, path, at, size)[0], 0, found.size
    )


async def _send(
    request: web.Request, read: Callable[[int, int], bytes], start: int, end: int
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    await response.prepare(request)
    while start < end and (data := await asyncio.to_thread(read, start, min(MB, end - start))):
        await response.write(data)
        start += len(data)
    return response
