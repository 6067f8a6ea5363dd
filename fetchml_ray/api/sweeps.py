"""Routes about sweeps."""

from aiohttp import web
from pydantic import Field

from fetchml_ray.api.requests import DRIVER, body, context_of
from fetchml_ray.control import sweep_commands, sweep_views
from fetchml_ray.model.spec.fields import Text, Variable
from fetchml_ray.model.strict import Document
from fetchml_ray.protocol.submission import Submission

routes = web.RouteTableDef()


class _Reopen(Document):
    trials: int | None = None
    """The new total, so that repeating the request adds nothing."""
    secrets: dict[Variable, Text] = Field({}, repr=False)


def _id(request: web.Request) -> str:
    return context_of(request).ledger.resolve(request.match_info["id"])


@routes.post("/v1/sweeps")
async def start(request: web.Request) -> web.Response:
    return web.json_response(
        await sweep_commands.start(request.app[DRIVER], await body(request, Submission))
    )


@routes.get("/v1/sweeps")
async def listing(request: web.Request) -> web.Response:
    sweeps = context_of(request).ledger.sweeps
    return web.json_response([sweep_views.summary(sweeps.get(id)) for id in sweeps.ids()])


@routes.get("/v1/sweeps/{id}")
async def view(request: web.Request) -> web.Response:
    return web.json_response(sweep_views.view(request.app[DRIVER], _id(request)))


@routes.post("/v1/sweeps/{id}/reopen")
async def reopen(request: web.Request) -> web.Response:
    asked = await body(request, _Reopen)
    sweep_commands.reopen(request.app[DRIVER], _id(request), asked.trials, asked.secrets)
    return web.json_response({})
