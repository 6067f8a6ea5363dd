"""Routes that lead to the cluster's MLflow server."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from fetchml_ray.api.requests import Driver, JsonRoute, read_body
from fetchml_ray.model.addresses import PASSED_BACK, PASSED_ON
from fetchml_ray.system.units import MB

router = APIRouter(route_class=JsonRoute)

_PREFIX = b"/v1/mlflow/"
_NEVER_A_PAGE = {"Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}


@router.post("/v1/mlflow")
async def mlflow(driver: Driver) -> str:
    """The address of the MLflow server, which is started if need be."""
    return await driver.trackers.mlflow_address()


async def _answered(path: str, request: Request, driver: Driver) -> AsyncIterator[Response]:
    """Keeps the server's answer open until ours has been sent."""
    target = request.scope["raw_path"].removeprefix(_PREFIX).decode()
    target += f"?{request.url.query}" * bool(request.url.query)
    body = await read_body(request, MB)
    async with driver.trackers.read_mlflow(request.method, path, target, body) as answer:
        headers = {name: answer.headers[name] for name in PASSED_BACK if name in answer.headers}
        yield StreamingResponse(
            answer.content.iter_any(),
            answer.status,
            headers | _NEVER_A_PAGE | {PASSED_ON: "mlflow"},
        )


@router.get("/v1/mlflow/{path:path}", response_class=StreamingResponse)
async def read_mlflow(answer: Annotated[Response, Depends(_answered)]) -> Response:
    """That path of the MLflow server, if it only reads."""
    return answer


@router.post("/v1/mlflow/{path:path}", response_class=StreamingResponse)
async def search_mlflow(answer: Annotated[Response, Depends(_answered)]) -> Response:
    """That path of the MLflow server, if it only searches."""
    return answer
