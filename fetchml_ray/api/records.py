"""Routes that build ahead, compare, verify and remove."""

import asyncio
import json

from aiohttp import web
from pydantic import Field

from fetchml_ray.api.requests import DRIVER, JobSelection, body, context_of, job_of, query
from fetchml_ray.control import admission, housekeeping
from fetchml_ray.control.comparing import compare
from fetchml_ray.model.errors import FetchError, Refused
from fetchml_ray.model.spec.fields import Label
from fetchml_ray.model.strict import Document, Size
from fetchml_ray.protocol.submission import Submission
from fetchml_ray.store.fingerprints import verify

routes = web.RouteTableDef()


class _Other(Document):
    other: Label


class _Collect(Document):
    max_cache_size: Size | None = Field(None)


@routes.post("/v1/builds")
async def build(request: web.Request) -> web.StreamResponse:
    """Streams JSON lines: any number with `output`, then one with `built` or `error`."""
    submission, driver = await body(request, Submission), request.app[DRIVER]
    (record, *_) = await admission.admit(driver.context, driver.crew.nodes, submission)
    response, said = web.StreamResponse(), bytearray()
    await response.prepare(request)
    building = asyncio.create_task(
        driver.crew.prebuilder.build(record, submission.secrets, said.extend)
    )

    async def send(**line: object) -> None:
        await response.write(json.dumps(line).encode() + b"\n")

    try:
        while not building.done() or said:
            await asyncio.wait([building], timeout=0.25)
            output, said[:] = said.decode(errors="replace"), b""
            await send(output=output)
        await send(built=building.result())
    except FetchError as error:
        await send(error=str(error))
    finally:
        building.cancel()
        admission.forget_uploads(driver.context, submission)
    return response


@routes.get("/v1/jobs/{id}/diff")
async def diff(request: web.Request) -> web.Response:
    context = context_of(request)
    ids = (job_of(request), job_of(request, query(request, _Other).other))
    a, b = (context.ledger.get(id).manifest for id in ids)
    return web.json_response(await asyncio.to_thread(compare, context.content, a, b))


@routes.get("/v1/jobs/{id}/verify")
async def check(request: web.Request) -> web.Response:
    context, id = context_of(request), job_of(request)
    manifest = context.ledger.get(id).manifest
    if not manifest.state.final:
        raise Refused(f"job {id} is {manifest.state}; its results are hashed when it ends")
    results = manifest.results
    problems = await asyncio.to_thread(verify, context.run_folder(id), results) if results else {}
    return web.json_response({"files": results.files if results else 0, "problems": problems})


@routes.post("/v1/remove")
async def remove(request: web.Request) -> web.Response:
    asked = await body(request, JobSelection)
    return web.json_response(
        await housekeeping.remove(context_of(request), asked.ids, asked.user, asked.force)
    )


@routes.post("/v1/gc")
async def collect(request: web.Request) -> web.Response:
    asked, driver = await body(request, _Collect), request.app[DRIVER]
    nodes = await housekeeping.trim(driver.context, driver.crew, asked.max_cache_size)
    return web.json_response(
        {"content": await housekeeping.sweep_content(driver.context), "nodes": nodes}
    )
