"""What the driver asks of a tracker. Every call may be repeated."""

from typing import Any, Protocol

from fetchml_ray.model.errors import FetchError
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.store.metrics import MetricLog

Entry = dict[str, Any]
"""A tracker's part of the manifest, which it fills in as it goes."""


class TrackerDown(FetchError):
    """It is worth another try later."""


class Tracker(Protocol):
    async def set_up(self, entry: Entry, job: Manifest, secrets: dict[str, str]) -> None:
        """`entry` has the key `teardown` if this was begun before."""

    async def exchange(self, entry: Entry, metrics: MetricLog, secrets: dict[str, str]) -> None:
        """Sends the metrics that we read, and takes in those that the script logged there."""

    async def tear_down(self, entry: Entry, job: Manifest, secrets: dict[str, str]) -> None:
        """Makes the tracker agree with the final manifest."""
