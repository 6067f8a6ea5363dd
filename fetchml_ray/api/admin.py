"""Routes about the driver and its nodes."""

import asyncio

import anyio
from fastapi import APIRouter, Request
from starlette.requests import ClientDisconnect

from fetchml_ray.api.requests import Driver, JsonRoute
from fetchml_ray.protocol import http

router = APIRouter(route_class=JsonRoute)


@router.get("/v1/status")
async def status(driver: Driver) -> http.Status:
    """The driver, its queues and its nodes."""
    return await driver.admin.status()


@router.post("/v1/drain")
async def drain(asked: http.Drain, driver: Driver) -> http.Drained:
    """Starts no more jobs on a node, or on any, or undoes that."""
    return http.Drained(node=driver.admin.drain(asked.node, asked.undo))


@router.post("/v1/nodes/lost")
async def node_lost(asked: http.NodeRequest, driver: Driver) -> http.NodeChanged:
    """Takes it that a node is off, so that its jobs go elsewhere without waiting for its lease."""
    return await driver.membership.declare_lost(asked.node)


@router.post("/v1/nodes/remove")
async def remove_node(asked: http.NodeRequest, driver: Driver) -> http.NodeChanged:
    """Forgets a node that is away."""
    return await driver.membership.remove(asked.node, asked.force)


@router.post("/v1/nodes/examine")
async def examine(driver: Driver) -> http.Examined:
    """Runs the checks of `fetchml doctor` on every node."""
    return await driver.admin.examine()


@router.post("/v1/close")
async def close(asked: http.Close, driver: Driver, request: Request) -> http.Closed:
    """Answers once nothing runs. If the client goes away before that, the queue goes on."""
    with anyio.CancelScope() as scope:

        async def cancel_when_client_leaves() -> None:
            await request.receive()
            scope.cancel()

        watching = asyncio.ensure_future(cancel_when_client_leaves())
        try:
            return await driver.admin.close(asked.force)
        finally:
            watching.cancel()
    raise ClientDisconnect
