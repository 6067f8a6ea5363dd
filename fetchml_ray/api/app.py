"""The HTTP application. Every route, also one that does not exist, asks for the token first."""

import hmac
import logging
import re
import sqlite3
import warnings

from fastapi import FastAPI, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from fetchml_ray import __version__
from fetchml_ray.api import (
    admin,
    certificates,
    content,
    files,
    jobs,
    monitoring,
    pages,
    records,
    sessions,
    sweeps,
    workspaces,
)
from fetchml_ray.api.requests import with_file_names
from fetchml_ray.driver.services import Services
from fetchml_ray.model.errors import FetchError, NotFound, StorageError, Unreachable
from fetchml_ray.protocol.cluster import ClusterError
from fetchml_ray.protocol.http import Error

# pydantic says this of FastAPI's own fields, for models that are built on first use as ours are.
warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)

_log = logging.getLogger("fetchml")

_MODULES = (
    *(admin, certificates, content, files, jobs, monitoring),
    *(pages, records, sessions, sweeps, workspaces),
)
_OPEN = re.compile(r"GET /(ui(/.*)?)?|POST /v1/nodes/certificate")
_FOR_JOBS = re.compile(
    r"GET /v1/(limits|status|usage|accounts|(jobs|sweeps)(/.*)?)"
    r"|POST /v1/(content(/missing|/partial)?|jobs|plans|sweeps(/\w+/reopen)?"
    r"|search|summaries|wait|cancel|update)"
)


def make_app(services: Services, token: str) -> FastAPI:
    app = FastAPI(
        title="fetchml",
        version=__version__,
        openapi_url="/v1/openapi.json",
        docs_url=None,  # These pages load their scripts from the internet.
        redoc_url=None,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
        redirect_slashes=False,
        dependencies=[Security(HTTPBearer(auto_error=False))],
        responses={"4XX": {"model": Error}, "5XX": {"model": Error}},
    )
    app.state.services = services
    for module in _MODULES:
        app.include_router(module.router)
    app.add_middleware(_RequireToken, token=token)
    expected = FetchError, HTTPException, RequestValidationError, ClientDisconnect
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


class _RequireToken:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._expected = app, f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("authorization", "").encode(errors="replace")
        answer = self._app
        if hmac.compare_digest(given, self._expected) or _OPEN.fullmatch(
            f"{scope.get('method')} {scope['path']}"
        ):
            pass
        elif not _is_of_a_job(scope, given):
            answer = _error(
                401, "the token is missing or wrong; it is in the file `token` in the home"
            )
        elif not _FOR_JOBS.fullmatch(f"{scope.get('method')} {scope['path']}"):
            answer = _error(
                403,
                "a job's token may only submit, read, change and cancel; do this outside the job",
            )
        await answer(scope, receive, send)


def _is_of_a_job(scope: Scope, given: bytes) -> bool:
    services: Services = scope["app"].state.services
    return services.sessions.is_token_of_a_job(given.decode().removeprefix("Bearer "))


async def _answer_error(request: Request, error: Exception) -> Response:
    match error:
        case NotFound():
            return _error(404, str(error))
        case Unreachable() | ClusterError():
            return _error(503, str(error))
        case StorageError():
            return _error(502, str(error))
        case FetchError():
            return _error(400, str(error))
        case RequestValidationError():
            first = error.errors()[0]
            return _error(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
        case HTTPException():
            return _error(
                error.status_code, f"{error.detail}; are client and driver the same version?"
            )
        case ClientDisconnect():
            return _error(400, "the connection was closed")
    _log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    if isinstance(error, OSError | sqlite3.OperationalError):
        return _error(507, f"the driver could not use its home ({error}); is the disk full?")
    return _error(500, f"the driver failed ({error!r}); driver.log in the home says more")


def _error(status: int, message: str) -> Response:
    return with_file_names(Error(error=message), status)
