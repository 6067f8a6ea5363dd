"""Routes about the driver and its nodes."""

from aiohttp import web

from fetchml_ray.api.requests import DRIVER, body
from fetchml_ray.control import commands, views
from fetchml_ray.model.spec.fields import Label
from fetchml_ray.model.strict import Document

routes = web.RouteTableDef()


class _Drain(Document):
    node: Label | None = None
    undo: bool = False


class _Close(Document):
    force: bool = False


@routes.get("/v1/status")
async def status(request: web.Request) -> web.Response:
    driver = request.app[DRIVER]
    if driver.loaded:
        driver.configuration.reload()
    return web.json_response(views.status(driver))


@routes.post("/v1/drain")
async def drain(request: web.Request) -> web.Response:
    asked, driver = await body(request, _Drain), request.app[DRIVER]
    # A drained node that has left can still be named, to undo that.
    known = asked.node is None or asked.node in driver.configuration.drained
    node = asked.node if known else driver.crew.nodes.named(asked.node or "")
    driver.configuration.drain(node, asked.undo)
    return web.json_response({"node": node})


@routes.post("/v1/close")
async def close(request: web.Request) -> web.Response:
    asked, driver = await body(request, _Close), request.app[DRIVER]
    return web.json_response(
        {"queued": await commands.close(driver.context, driver.configuration, asked.force)}
    )
