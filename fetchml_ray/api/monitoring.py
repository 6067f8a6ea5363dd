"""Routes about what jobs report and use, and the driver's Prometheus metrics."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from pydantic import Field

from fetchml_ray.api.requests import DRIVER, context_of, job_of, query
from fetchml_ray.control import views
from fetchml_ray.control.context import Context
from fetchml_ray.control.gauges import current_values
from fetchml_ray.control.meters import BUCKETS, CATALOGUE, EXECUTION, PREFIX
from fetchml_ray.model.spec.fields import Label
from fetchml_ray.model.strict import Document
from fetchml_ray.store.metrics import MetricLog

routes = web.RouteTableDef()


class _History(Document):
    name: Label | None = None
    points: int = Field(1000, ge=1, le=100_000)


@routes.get("/v1/jobs/{id}/metrics")
async def history(request: web.Request) -> web.Response:
    asked, run = query(request, _History), context_of(request).run_folder(job_of(request))
    return web.json_response(
        await asyncio.to_thread(lambda: MetricLog(run).history(asked.points, asked.name))
    )


@routes.get("/v1/usage")
async def usage(request: web.Request) -> web.Response:
    return web.json_response(views.usage(request.app[DRIVER]))


@routes.post("/v1/mlflow")
async def mlflow(request: web.Request) -> web.Response:
    """Starts the shared server if need be."""
    driver = request.app[DRIVER]
    servers = driver.trackers.servers
    servers.shared.invalidate()
    return web.json_response(
        driver.context.settings.tracking_uri or await servers.shared.uri(servers.http)
    )


@routes.get("/metrics")
async def prometheus(request: web.Request) -> web.Response:
    return web.Response(
        body=generate_latest(_Families(context_of(request))), content_type="text/plain"
    )


@dataclass
class _Families(Collector):
    context: Context

    def collect(self) -> Iterator[Metric]:
        for name, series in current_values(self.context).items():
            kind = CATALOGUE[name]
            make = CounterMetricFamily if kind.type == "counter" else GaugeMetricFamily
            family = make(PREFIX + name, kind.meaning, labels=kind.labels)
            for key, value in series.items():
                family.add_metric(key, value)
            yield family
        meters = self.context.meters
        buckets = list(
            zip([*map(str, BUCKETS), "+Inf"], accumulate(meters.executions), strict=True)
        )
        yield HistogramMetricFamily(
            PREFIX + EXECUTION, CATALOGUE[EXECUTION].meaning, buckets, meters.execution_seconds
        )
