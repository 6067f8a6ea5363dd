"""TensorBoard has only files, which are collected with the results, and no run to close."""

from fetchml_ray.model.manifest import Manifest
from fetchml_ray.store.metrics import MetricLog
from fetchml_ray.tracking.tracker import Entry


class TensorBoard:
    async def set_up(self, entry: Entry, job: Manifest, secrets: dict[str, str]) -> None:
        entry["log_dir"] = f"{job.run_dir}/tracking/tensorboard"

    async def exchange(self, entry: Entry, metrics: MetricLog, secrets: dict[str, str]) -> None:
        """Event files are read on the node, with the job's other output."""

    async def tear_down(self, entry: Entry, job: Manifest, secrets: dict[str, str]) -> None:
        """Nothing is open."""
