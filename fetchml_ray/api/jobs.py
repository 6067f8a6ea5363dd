"""Routes that submit, list, watch and cancel jobs."""

from typing import Annotated, Any

from aiohttp import web
from pydantic import BeforeValidator, Field

from fetchml_ray.api.requests import DRIVER, JobSelection, LongPoll, body, context_of, job_of, query
from fetchml_ray.control import admission, commands, sweep_commands, views
from fetchml_ray.control.preview import preview
from fetchml_ray.model.spec.fields import Label
from fetchml_ray.model.states import State, is_sweep
from fetchml_ray.model.strict import Document
from fetchml_ray.protocol.submission import MAX_JOBS_PER_SUBMISSION, Submission
from fetchml_ray.system.files import size_of

routes = web.RouteTableDef()


class _Listing(Document):
    state: Annotated[list[State], BeforeValidator(lambda text: text.split(","))] = []
    queue: Label | None = None
    user: Label | None = None
    sweep: Label | None = None
    before: Label | None = None
    limit: int = Field(100, ge=1, le=1000)


class _Watch(LongPoll):
    """What the client has seen so far."""

    log_bytes: int = Field(0, ge=0)
    build_bytes: int = Field(0, ge=0)
    mark: str = ""


class _Wait(LongPoll):
    ids: list[Label] = Field(max_length=MAX_JOBS_PER_SUBMISSION)


@routes.post("/v1/jobs")
async def submit(request: web.Request) -> web.Response:
    submission, driver = await body(request, Submission), request.app[DRIVER]
    return web.json_response(await admission.submit(driver.context, driver.crew.nodes, submission))


@routes.post("/v1/plans")
async def plan(request: web.Request) -> web.Response:
    submission, driver = await body(request, Submission), request.app[DRIVER]
    context, nodes = driver.context, driver.crew.nodes
    records = await admission.admit(context, nodes, submission)
    admission.forget_uploads(context, submission)
    known = [
        (node, nodes.members[name].facts) for name, node in context.scheduler.state.nodes.items()
    ]
    return web.json_response([preview(record, known, context.settings) for record in records])


@routes.get("/v1/jobs")
async def listing(request: web.Request) -> web.Response:
    asked, context = query(request, _Listing), context_of(request)
    records = context.ledger.newest(
        asked.limit,
        asked.before,
        asked.state,
        queue=asked.queue,
        user=asked.user,
        sweep=asked.sweep and context.ledger.resolve(asked.sweep),
    )
    return web.json_response([views.summary(request.app[DRIVER], record) for record in records])


@routes.get("/v1/jobs/{id}")
async def manifest(request: web.Request) -> web.Response:
    context = context_of(request)
    found = views.live_manifest(request.app[DRIVER], context.ledger.get(job_of(request)))
    return web.json_response(text=found.model_dump_json())


@routes.get("/v1/jobs/{id}/watch")
async def watch(request: web.Request) -> web.Response:
    """Answers once the job has news, or at the timeout."""
    seen, context, job = query(request, _Watch), context_of(request), job_of(request)
    run, answer = context.run_folder(job), dict[str, Any]()

    def has_news() -> bool:
        found = views.live_manifest(request.app[DRIVER], context.ledger.get(job))
        answer.update(found.model_dump(mode="json", include={"state", "message", "notices"}))
        answer["attempts"] = [attempt.message for attempt in found.attempts]
        answer["mark"] = str(hash((found.state, found.message, len(found.attempts))))
        answer["log_bytes"] = run.log(len(found.attempts)).size
        answer["build_bytes"] = size_of(run.build_log)
        return found.state.final or any(answer[key] != value for key, value in known.items())

    known = seen.model_dump(exclude={"timeout"})
    await context.until(has_news, seen.timeout, interval=0.1)
    return web.json_response(answer)


@routes.post("/v1/wait")
async def wait(request: web.Request) -> web.Response:
    """The states of those that are final, once one is, or at the timeout."""
    asked, context = await body(request, _Wait), context_of(request)
    known = context.scheduler.state.jobs
    ids = {id: id if id in known else context.ledger.resolve(id) for id in asked.ids}

    def ended() -> dict[str, State]:
        active = context.scheduler.state.jobs
        states = {given: context.ledger.state(id) for given, id in ids.items() if id not in active}
        return {given: state for given, state in states.items() if state and state.final}

    return web.json_response(await context.until(ended, asked.timeout))


@routes.post("/v1/cancel")
async def cancel(request: web.Request) -> web.Response:
    asked, driver = await body(request, JobSelection), request.app[DRIVER]
    ids = list(map(driver.context.ledger.resolve, asked.ids))
    jobs = commands.cancel(
        driver.context, [id for id in ids if not is_sweep(id)], asked.user, asked.force
    )
    sweeps = [
        id
        for id in filter(is_sweep, ids)
        if sweep_commands.cancel(driver, id, asked.user, asked.force)
    ]
    return web.json_response([*sweeps, *jobs])
