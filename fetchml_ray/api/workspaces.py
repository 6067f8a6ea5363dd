"""Routes about Jupyter workspaces."""

from typing import Literal

from aiohttp import web

from fetchml_ray.api.requests import DRIVER, body, context_of, query
from fetchml_ray.control import workspaces
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.spec.fields import Label, Word
from fetchml_ray.model.strict import Document
from fetchml_ray.protocol.submission import Submission

routes = web.RouteTableDef()


class _Owner(Document):
    user: Label


class _Start(Document):
    name: Word
    submission: Submission


class _Change(_Owner):
    name: Label
    action: Literal["stop", "trash", "purge", "restore"]


@routes.get("/v1/workspaces")
async def listing(request: web.Request) -> web.Response:
    driver = request.app[DRIVER]
    return web.json_response(
        await workspaces.listing(driver.context, driver.crew, query(request, _Owner).user)
    )


@routes.post("/v1/workspaces")
async def start(request: web.Request) -> web.Response:
    asked, driver = await body(request, _Start), request.app[DRIVER]
    if len(asked.submission.entries) != 1 or len(asked.submission.each_job()) != 1:
        raise Refused("a workspace starts with exactly one job")
    return web.json_response(
        await workspaces.start(driver.context, driver.crew, asked.name, asked.submission)
    )


@routes.post("/v1/workspaces/change")
async def change(request: web.Request) -> web.Response:
    asked, context = await body(request, _Change), context_of(request)
    if asked.action == "stop":
        await workspaces.stop(context, asked.user, asked.name)
    elif asked.action == "restore":
        workspaces.restore(context, asked.user, asked.name)
    else:
        await workspaces.remove(context, asked.user, asked.name, purge=asked.action == "purge")
    return web.json_response({})
