"""The HTTP server. Every route, also one that does not exist, asks for the token first."""

import hmac
import socket
import sqlite3
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from fetchml_ray.api import admin, content, files, jobs, monitoring, records, sweeps, workspaces
from fetchml_ray.api.requests import DRIVER, MAX_REQUEST
from fetchml_ray.control.context import log
from fetchml_ray.control.driver import Driver
from fetchml_ray.model.errors import FetchError, NotFound, Refused, Unreachable
from fetchml_ray.system.ports import listen_again

_TOKEN = web.AppKey("token", bytes)


def make_app(driver: Driver) -> web.Application:
    app = web.Application(middlewares=[_guard], client_max_size=MAX_REQUEST)
    app[DRIVER], app[_TOKEN] = driver, f"Bearer {driver.context.home.token}".encode()
    for module in (admin, content, files, jobs, monitoring, records, sweeps, workspaces):
        app.add_routes(module.routes)
    return app


async def serve(driver: Driver, host: str) -> tuple[web.AppRunner, int]:
    """Keeps the port from one driver to the next, so that a stored login goes on working."""
    context = driver.context
    if fixed := context.settings.port:
        try:
            listener = socket.create_server((host, fixed))
        except OSError as error:
            raise Refused(f"cannot listen on {host}:{fixed}: {error}") from None
    else:
        listener = listen_again(host, context.ledger.note("port"))
    port: int = listener.getsockname()[1]
    with suppress(sqlite3.Error):
        context.ledger.set_note("port", port)
    runner = web.AppRunner(make_app(driver), access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner, port


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    if not hmac.compare_digest(given, request.app[_TOKEN]):
        return _error(401, "the token is missing or wrong; it is in the file `token` in the home")
    try:
        return await handler(request)
    except NotFound as error:
        return _error(404, str(error))
    except Unreachable as error:
        return _error(503, str(error))
    except FetchError as error:
        return _error(400, str(error))
    except web.HTTPException as error:
        return _error(error.status, f"{error.reason}; are client and driver the same version?")
    except ConnectionError:
        return _error(400, "the connection was closed")
    except (OSError, sqlite3.OperationalError) as error:
        log.exception("%s %s failed", request.method, request.path)
        return _error(507, f"the driver could not use its home ({error}); is the disk full?")
    except Exception as error:
        log.exception("%s %s failed", request.method, request.path)
        return _error(500, f"the driver failed ({error!r}); driver.log in the home says more")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
