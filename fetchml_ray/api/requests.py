"""Reading a request into a model, within limits."""

import asyncio
import json
from typing import TypeVar

from aiohttp import web
from pydantic import Field

from fetchml_ray.control.context import Context
from fetchml_ray.control.driver import Driver
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.spec.fields import Label
from fetchml_ray.model.strict import Document
from fetchml_ray.protocol.submission import MAX_JOBS_PER_SUBMISSION
from fetchml_ray.system.units import KB, MB, format_size

MAX_REQUEST = 32 * MB
DRIVER = web.AppKey("driver", Driver)

D = TypeVar("D", bound=Document)


class LongPoll(Document):
    timeout: float = Field(0, ge=0, le=60)


class JobSelection(Document):
    ids: list[Label] = Field(max_length=MAX_JOBS_PER_SUBMISSION)
    user: Label
    force: bool = False


def context_of(request: web.Request) -> Context:
    return request.app[DRIVER].context


def job_of(request: web.Request, given: str | None = None) -> str:
    return context_of(request).ledger.one_job(given or request.match_info["id"])


def query(request: web.Request, model: type[D]) -> D:
    return model.model_validate(dict(request.query))


async def body(request: web.Request, model: type[D]) -> D:
    too_large = Refused(f"the request is over {format_size(MAX_REQUEST)}; send it in parts")
    if (request.content_length or 0) > MAX_REQUEST:
        raise too_large
    try:
        data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None

    def parse() -> D:
        try:
            return model.model_validate(json.loads(data))
        except (ValueError, RecursionError):
            raise Refused("the request is not JSON, or is nested too deeply") from None

    return await asyncio.to_thread(parse) if len(data) > 64 * KB else parse()
