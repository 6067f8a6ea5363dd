"""Keeping an attempt's log, metrics and results up to date in its run folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import anyio

from fetchml_ray.driver.data.artifacts import ArtifactStore
from fetchml_ray.driver.data.collect import Collected
from fetchml_ray.driver.jobs.syncing import Syncer
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.driver.tasks import Tasks, deadline
from fetchml_ray.driver.trackers.runs import Trackers
from fetchml_ray.model.manifest import Manifest
from fetchml_ray.model.settings import Settings
from fetchml_ray.protocol import calls
from fetchml_ray.protocol.cluster import ClusterError, NodeError
from fetchml_ray.protocol.launch import Outcome
from fetchml_ray.protocol.report import Cursor, Readings, TaskQuery, TaskReport
from fetchml_ray.store.metrics import MAX_NAMES, MAX_POINTS, MetricLog
from fetchml_ray.system.files import size_of
from fetchml_ray.system.units import counted

_INTERVAL_S = 1
_LOG_INTERVAL_S = 0.5
_EARLY_STOPPING_INTERVAL_S = 0.1
_SEARCH_INTERVAL_S = 5
_TRACKER_INTERVAL_S = 2
_PATTERN_WARNING_AFTER_S = 300
_DRAIN_TIMEOUT_S = 3600


@dataclass(frozen=True)
class Monitors:
    """Makes the monitor of each attempt."""

    artifacts: ArtifactStore
    trackers: Trackers
    tasks: Tasks
    settings: Callable[[], Settings]
    may_stop_early: Callable[[str], bool]
    on_metrics: Callable[[str, MetricLog], None]

    def of(self, manifest: Manifest, on_error: Callable[[str, Exception], None]) -> "Monitor":
        return Monitor(self, manifest, on_error)


class Monitor:
    """Follows one attempt. An error here is recorded on the job, and never ends it."""

    def __init__(
        self, shared: Monitors, manifest: Manifest, on_error: Callable[[str, Exception], None]
    ) -> None:
        self._shared, self._manifest, self._on_error = shared, manifest, on_error
        self._job, self.number = manifest.id, len(manifest.attempts)
        run = shared.artifacts.run_folder(manifest.id)
        self._log = run.attempt_log(self.number)
        self._patterns: dict[str, str] = manifest.spec.get("metrics", {}).get("patterns", {})
        self._since = anyio.current_time()
        self._search_at = self._since + _INTERVAL_S
        self._too_slow: set[str] = set()
        self._unreadable, self._log_size = 0, size_of(self._log)
        self._log_linked = self._more = self._drained = False
        self._log_error: OSError | None = None
        self._node: Node | None = None
        self.syncer: Syncer | None = None
        """While the attempt runs."""
        self.metrics = MetricLog(run)
        self.usage: dict[str, Any] = {}
        self.outcome: Outcome | None = None

    async def follow(self, node: Node) -> None:
        """Returns once the keeper is gone. Raises NodeLost."""
        shared, self._node = self._shared, node
        collector = partial(shared.artifacts.collector, self._manifest, self.number, node)
        syncer = self.syncer = Syncer(collector, shared.settings, self._on_error)
        loops = [syncer.keep_syncing, *([self._keep_exchanging] if self._manifest.tracking else [])]
        tasks = [shared.tasks.spawn(loop) for loop in loops]
        try:
            await node.reports.follow(self)
        finally:
            self.syncer = None
            for task in tasks:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await syncer.stop()

    async def collect(self, node: Node, exit_code: int | None) -> Collected:
        """Brings in all that the ended attempt has left: log, metrics and results."""
        self._node = node
        with deadline("reading its log and metrics", _DRAIN_TIMEOUT_S):
            while not self._drained:
                answer = await node.call(calls.Report(node.facts.work, [self.query()]))
                self.take(answer.tasks[0])
                if not answer.tasks[0].keeper_gone:
                    await anyio.sleep(_INTERVAL_S)
        collector = self._shared.artifacts.collector(self._manifest, self.number, node)
        collected = await collector.collect(exit_code)
        if self._log_error:
            collected.problems["log"] = f"the head could not store it ({self._log_error.strerror})"
            collected.retry, self._drained = True, False
        return collected

    def notices(self, final: bool) -> list[str]:
        """What the user should know about the job's metrics."""
        known = self.metrics.state.counts
        waited = anyio.current_time() - self._since > _PATTERN_WARNING_AFTER_S
        silent = self._patterns.keys() - known.keys() - self._too_slow if final or waited else ()
        notices = [
            f"the pattern for the metric {name!r} never matched a number in the log"
            for name in sorted(silent)
        ]
        for name in sorted(self._too_slow):
            notices.append(f"the pattern for the metric {name!r} is too slow, and was dropped")
        if self._unreadable:
            lines = counted(self._unreadable, "line")
            notices.append(f"{lines} of the metrics file held no JSON object")
        if self.metrics.state.rebuilt:
            notices.append("the index of its metrics was damaged, so some points may appear twice")
        if sum(known.values()) >= MAX_POINTS:
            notices.append(f"only the first {MAX_POINTS} points, and each metric's last, are kept")
        if len(known) >= MAX_NAMES:
            notices.append(f"only the first {MAX_NAMES} metrics are kept")
        return notices

    def interval_s(self) -> float:
        if self._more:
            return 0
        if self._shared.may_stop_early(self._job):
            return _EARLY_STOPPING_INTERVAL_S
        return _INTERVAL_S if self._log_linked else _LOG_INTERVAL_S

    def query(self) -> TaskQuery:
        assert self._node
        stored = self.metrics.state.cursor
        cursor = Cursor(**{key: stored[key] for key in stored.keys() & asdict(Cursor()).keys()})
        if cursor.attempt != self.number:
            cursor = replace(cursor, attempt=self.number, log=0, file=0)
        return TaskQuery(
            self._node.folder(self._job, self.number),
            cursor,
            {name: text for name, text in self._patterns.items() if name not in self._too_slow},
            search=anyio.current_time() >= self._search_at,
            log_offset=None if self._log_linked else self._log_size,
            link_log_to=self._log if self._node.machine.is_head and not self._log_linked else None,
            every_point=sum(self.metrics.state.counts.values()) < MAX_POINTS,
        )

    def take(self, report: TaskReport) -> None:
        self.outcome, self._more = report.outcome, False
        self._take_log(report)
        if report.error:
            self._on_error("reading its log and metrics", NodeError(report.error))
        if report.readings:
            with self._recording_errors("storing its metrics"):
                self._take_readings(report.readings, report.seconds)
        was_read = bool(report.readings or report.error)
        self._drained = report.keeper_gone and was_read and not self._more

    def _take_log(self, report: TaskReport) -> None:
        self._log_linked |= report.log_linked
        self._log_error = None
        if report.log and not self._log_linked:
            try:
                with self._log.open("ab") as stream:
                    stream.write(report.log)
                self._more = report.more_log
            except OSError as error:
                self._log_error = error
                self._on_error("storing its log", error)
            self._log_size = size_of(self._log)

    def _take_readings(self, found: Readings, seconds: float) -> None:
        if (now := anyio.current_time()) >= self._search_at:
            self._search_at = now + max(_SEARCH_INTERVAL_S, 50 * seconds)
        self.usage = found.usage or self.usage
        self._unreadable += found.unreadable
        self._too_slow.update(found.too_slow)
        self.metrics.add(found.points, asdict(found.cursor))
        self._more |= found.more
        self._shared.on_metrics(self._job, self.metrics)

    async def _keep_exchanging(self) -> None:
        """A point that the job has logged to its tracker also shows that it has not stalled."""
        while self._node:
            await anyio.sleep(_TRACKER_INTERVAL_S)
            before = self.metrics.state.size
            with (
                self._recording_errors("exchanging metrics with its tracker"),
                suppress(ClusterError),
            ):
                await self._shared.trackers.exchange(
                    self._job, self._manifest.tracking, self.metrics
                )
                if self.metrics.state.size != before:
                    await self._node.call(
                        calls.MarkActive(self._node.folder(self._job, self.number))
                    )

    @contextmanager
    def _recording_errors(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_error(doing, error)
