"""Routes that hand out a job's log and files."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated

from anyio.to_thread import run_sync
from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from fetchml_ray.api.requests import Driver, JobId, JsonRoute, with_file_names
from fetchml_ray.protocol import http
from fetchml_ray.system.scan import PathInfo
from fetchml_ray.system.units import MB

router = APIRouter(route_class=JsonRoute)


@router.get("/v1/jobs/{id}/log", response_class=StreamingResponse)
async def log(job: JobId, asked: Annotated[http.LogRange, Query()], driver: Driver) -> Response:
    """Bytes of the log of all attempts, or of the build."""
    read, size = driver.queries.log(job, build=asked.stream == "build")
    start, end, _ = slice(asked.offset, asked.end).indices(size)
    return _send(read, start, end)


@router.get("/v1/jobs/{id}/files", response_model=dict[str, PathInfo])
async def files(job: JobId, driver: Driver) -> Response:
    """What is in the run folder, by path."""
    return with_file_names(await driver.queries.files(job))


@router.get("/v1/jobs/{id}/file", response_class=StreamingResponse)
async def file(job: JobId, asked: Annotated[http.FilePath, Query()], driver: Driver) -> Response:
    """One file of the run folder."""
    read, size = driver.queries.file(job, asked.path)
    return _send(read, 0, size)


def _send(read: Callable[[int, int], bytes], start: int, end: int) -> Response:
    async def chunks() -> AsyncIterator[bytes]:
        at = start
        while at < end and (data := await run_sync(read, at, min(MB, end - at))):
            yield data
            at += len(data)

    return StreamingResponse(chunks(), media_type="application/octet-stream")
