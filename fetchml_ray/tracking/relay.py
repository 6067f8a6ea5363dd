"""What a job takes for its MLflow server. It passes requests on, from any node, with three changes.

- The job's run seems to lie in the experiment that the script last chose. Otherwise the client
  refuses to go on after `set_experiment`.
- A parameter that the run already has with another value is renamed. Otherwise it is an error.
- Further runs that the script opens are marked, so that they can be closed when it is gone.
"""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.spec.command import read_scalar
from fetchml_ray.system.units import MB
from fetchml_ray.tracking.mlflow import STARTED_BY_TAG
from fetchml_ray.tracking.mlflow_api import Api

_CHANGED = re.compile(
    r"api/2.0/mlflow/(experiments/(?:get|get-by-name)|runs/(?:get|create|log-batch|log-parameter))"
)
_PASSED = (
    "Content-Type",
    "Content-Length",
    "Content-Encoding",
    "Content-Disposition",
    "Content-Range",
    "Range",
)


@dataclass(frozen=True)
class Caller:
    job: str
    attempt: int
    run_id: str | None
    api: Api
    opens_run_in: Callable[[str], None]
    chosen: dict[str, str]
    """Kept for as long as the job runs."""


def make_relay(identify: Callable[[str], Awaitable[Caller | None]]) -> web.Application:
    async def handle(request: web.Request) -> web.StreamResponse:
        caller = None
        try:
            if not (caller := await identify(request.match_info["key"])):
                return web.json_response({"error_code": "PERMISSION_DENIED"}, status=403)
            return await _pass_on(request, caller)
        except (FetchError, aiohttp.ClientError, asyncio.TimeoutError) as error:
            if caller:
                caller.api.servers.shared.invalidate()
            return web.json_response(
                {"error_code": "TEMPORARILY_UNAVAILABLE", "message": str(error)}, status=503
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            return web.json_response({"error_code": "MALFORMED_REQUEST"}, status=400)

    app = web.Application(client_max_size=16 * MB)
    app.router.add_route("*", "/{key}/{path:.*}", handle)
    return app


async def _pass_on(request: web.Request, caller: Caller) -> web.StreamResponse:
    api, rest = caller.api, request.raw_path.split("/", 2)[2]
    if ".." in request.match_info["path"].split("/"):
        raise ValueError
    headers = {name: request.headers[name] for name in _PASSED if name in request.headers}
    action = found[1] if (found := _CHANGED.fullmatch(request.match_info["path"])) else None
    body: Any = request.content if request.body_exists else None
    if action and body:
        body = json.dumps(await _changed_request(caller, action, await request.json()))
        headers = {"Content-Type": "application/json"}
    options: dict[str, Any] = {
        "data": body,
        "timeout": aiohttp.ClientTimeout(sock_read=300),
        "allow_redirects": False,
    }
    headers |= {**api.headers, "Accept-Encoding": "identity"}
    async with api.servers.http.request(
        request.method, URL(f"{api.uri}/{rest}", encoded=True), headers=headers, **options
    ) as answer:
        if action and answer.ok:
            return web.json_response(_changed_answer(caller, action, await answer.json()))
        response = web.StreamResponse(
            status=answer.status,
            headers={n: answer.headers[n] for n in _PASSED if n in answer.headers},
        )
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
        return response


async def _changed_request(caller: Caller, action: str, body: dict[str, Any]) -> dict[str, Any]:
    if action == "runs/create":
        caller.opens_run_in(str(body.get("experiment_id", "0")))
        body.setdefault("tags", []).append({"key": STARTED_BY_TAG, "value": caller.job})
    params = [body] if action == "runs/log-parameter" else body.get("params")
    if params and caller.run_id and caller.run_id in (body.get("run_id"), body.get("run_uuid")):
        run = (await caller.api.get("runs/get", run_id=caller.run_id))["run"]
        has = {each["key"]: each.get("value", "") for each in run.get("data", {}).get("params", ())}
        for param in params:
            value = param.get("value", "")
            if read_scalar(earlier := has.get(param["key"], value)) == read_scalar(value):
                param["value"] = earlier
            else:
                param["key"] = f"attempt{caller.attempt}.{param['key']}"
    return body


def _changed_answer(caller: Caller, action: str, body: dict[str, Any]) -> dict[str, Any]:
    if action.startswith("experiments/"):
        caller.chosen["experiment"] = body["experiment"]["experiment_id"]
    elif action == "runs/get" and (info := body["run"]["info"])["run_id"] == caller.run_id:
        info["experiment_id"] = caller.chosen.get("experiment", info["experiment_id"])
    return body
