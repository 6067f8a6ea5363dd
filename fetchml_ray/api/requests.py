"""Reading a request into its model within limits, and what every route is given."""

import json
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

from anyio.to_thread import run_sync
from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from fetchml_ray.driver.services import Services
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.strict import Document
from fetchml_ray.system.units import KB, MB, format_size

MAX_REQUEST = 32 * MB

D = TypeVar("D", bound=Document)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Driver = Annotated[Services, Depends(_services)]


async def _job(id: str, driver: Driver) -> str:
    return driver.queries.id_of(id)


JobId = Annotated[str, Depends(_job)]
"""The whole id of the job that the path names by a prefix, or by its sweep."""


class JsonRoute(APIRoute):
    """Reads a route's body itself: up to a limit, as JSON whatever its type, and off the loop if large."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not self.body_field:
            return handle
        model: Any = self.body_field.field_info.annotation

        async def read_then_handle(request: Request) -> Response:
            return await handle(_Parsed(request, await _read(request, model)))

        return read_then_handle


class _Parsed(Request):
    """A request whose body is already a model, which FastAPI then takes as it is."""

    def __init__(self, request: Request, body: Document) -> None:
        headers = [(b"content-type", b"application/json")]
        super().__init__({**request.scope, "headers": headers}, request.receive)
        self._model = body

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Any:
        return self._model


async def _read(request: Request, model: type[D]) -> D:
    too_large = Refused(f"the request is over {format_size(MAX_REQUEST)}; send it in parts")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_REQUEST:
            raise too_large

    def parse() -> D:
        try:
            return model.model_validate(json.loads(data))
        except (ValueError, RecursionError):
            raise Refused("the request is not JSON, or is nested too deeply") from None

    return await run_sync(parse) if len(data) > 64 * KB else parse()


def with_file_names(answer: Any, status: int = 200) -> Response:
    """JSON that may hold names that are not UTF-8, which pydantic's own encoder refuses."""
    plain = answer.model_dump() if isinstance(answer, BaseModel) else answer
    return Response(json.dumps(plain), status, media_type="application/json")
