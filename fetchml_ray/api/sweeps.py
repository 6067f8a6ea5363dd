"""Routes about sweeps."""

from fastapi import APIRouter

from fetchml_ray.api.requests import Driver, JsonRoute
from fetchml_ray.protocol import http
from fetchml_ray.protocol.submission import Submission

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/sweeps")
async def start_sweep(submission: Submission, driver: Driver) -> str:
    """Starts a sweep, or finds the one with the same key, and returns its id."""
    return await driver.sweeps.start(submission)


@router.get("/v1/sweeps")
async def list_sweeps(driver: Driver) -> list[http.SweepSummary]:
    """Newest first."""
    return driver.sweeps.listing()


@router.get("/v1/sweeps/{id}")
async def show_sweep(id: str, driver: Driver) -> http.SweepView:
    """The sweep with its trials, best first."""
    return driver.sweeps.view(id)


@router.post("/v1/sweeps/{id}/reopen")
async def reopen_sweep(id: str, asked: http.Reopen, driver: Driver) -> http.Done:
    """Adds trials, or runs the failed ones again."""
    driver.sweeps.reopen(id, asked.trials, asked.secrets)
    return http.Done()
