"""Making a job ready on a node while it is still queued, so that no slot waits for it."""

import asyncio
import sqlite3
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fetchml_ray.agent.attempt.stage import hand_over, stage_attempt
from fetchml_ray.agent.build.folder import BuildFailed
from fetchml_ray.control.builds import Builds, Waiter
from fetchml_ray.control.checkpoints import newest_checkpoint
from fetchml_ray.control.cluster import NODE_FAULTS, NodeLost
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.launching import order_for
from fetchml_ray.control.nodes import Member, Nodes
from fetchml_ray.control.pins import pin
from fetchml_ray.control.provisioning.errand import Errand
from fetchml_ray.control.provisioning.supplies import provide
from fetchml_ray.control.provisioning.trees import LARGE
from fetchml_ray.control.relaying import Relaying
from fetchml_ray.control.trackers import Trackers, trackers_of
from fetchml_ray.control.transfer import restore_outputs
from fetchml_ray.model.errors import Refused, Unreachable
from fetchml_ray.model.manifest import EnvironmentRecord, Results, SnapshotRecord
from fetchml_ray.model.states import Reason
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.launch_request import LaunchRequest
from fetchml_ray.runner.reaper import discard
from fetchml_ray.scheduling.events import PrepareFailed, Preparing
from fetchml_ray.scheduling.instructions import Prepare
from fetchml_ray.scheduling.jobs import Preparation
from fetchml_ray.store.fingerprints import freeze_results

_TRACKER_PATIENCE = 0.5
"""Seconds for which a job keeps its place in line while its run is made."""


@dataclass(frozen=True)
class Prepared:
    order: LaunchRequest
    environment: EnvironmentRecord
    seconds: float


@dataclass
class _Work:
    member: Member
    folder: AttemptFolder
    prepared: Prepared | None = None
    task: asyncio.Task[None] | None = None
    staging: bool = False
    """It is writing into the folder, so it must end before the folder can be removed."""


class Preparations:
    def __init__(
        self, context: Context, nodes: Nodes, trackers: Trackers, relaying: Relaying
    ) -> None:
        self._context, self._nodes = context, nodes
        self._trackers, self._relaying = trackers, relaying
        self.builds = Builds(context)
        self._work: defaultdict[str, dict[str, _Work]] = defaultdict(dict)

    def begin(self, order: Prepare) -> None:
        member = self._nodes.members[order.node]
        # The node left and came back while the job was being prepared on it.
        if (earlier := self._work[order.job].get(order.node)) and earlier.task:
            earlier.task.cancel()
        work = _Work(member, member.facts.work.attempt(order.job, order.attempt))
        work.task = self._context.spawn(self._run(order, work))
        self._work[order.job][order.node] = work

    def result(self, job: str, node: str) -> Prepared:
        prepared = self._work[job][node].prepared
        assert prepared, "a job starts only where it is ready"
        return prepared

    @property
    def jobs(self) -> list[str]:
        return list(self._work)

    def drop(self, job: str, keep: str | None = None) -> None:
        """Forgets a job's preparations, and undoes them except on the node that it runs on."""
        for node, work in self._work.pop(job, {}).items():
            if node != keep:
                self._context.spawn(self._undo(work))

    async def _undo(self, work: _Work) -> None:
        assert work.task
        if not work.staging:
            work.task.cancel()
        await asyncio.wait([work.task])
        with suppress(*NODE_FAULTS):
            await work.member.call(discard, work.folder)

    async def _run(self, order: Prepare, work: _Work) -> None:
        def fail(reason: Reason, message: str) -> None:
            self._context.feed(PrepareFailed(order.job, order.attempt, reason, message))

        try:
            await self._prepare(order, work)
        except NodeLost:
            return
        except (sqlite3.Error, Unreachable):
            raise
        except (BuildFailed, Refused) as error:
            fail(Reason.ENVIRONMENT_FAILED, str(error))
        except Exception as error:
            log.exception("job %s could not be prepared", order.job)
            fail(Reason.START_FAILED, f"it could not be prepared on {order.node}: {error}")
        else:
            self._context.feed(
                Preparing(order.job, order.attempt, order.node, Preparation(ready=True))
            )

    async def _prepare(self, asked: Prepare, work: _Work) -> None:
        context, member, began = self._context, work.member, time.monotonic()
        manifest, run = context.ledger.get(asked.job).manifest, context.run_folder(asked.job)
        spec, secrets, preparation = (
            manifest.job_spec(),
            context.secrets.get(asked.job),
            Preparation(),
        )
        await asyncio.to_thread(run.create)

        def report(slow: str | None) -> None:
            nonlocal preparation
            if slow != preparation.slow:
                preparation = Preparation(slow=slow)
                context.feed(Preparing(asked.job, asked.attempt, asked.node, preparation))

        # Not cancelled with this preparation, so that teardown finds whatever it made.
        opening = context.spawn(self._trackers.set_up(asked.job)) if trackers_of(manifest) else None
        if manifest.snapshot and not manifest.snapshot.id:
            report("freezing the results that it reads")
            await self._freeze(manifest.id, manifest.snapshot)
        waiter = Waiter(
            asked.job, run.log_build, {name: secrets[name] for name in spec.environment.secrets}
        )
        keep = partial(pin, context.ledger)
        provisioned = await provide(
            Errand(context, self.builds, member, manifest, spec, waiter, report, keep)
        )

        provisioned.address = member.machine.address
        if opening and not (await asyncio.wait([opening], timeout=_TRACKER_PATIENCE))[0]:
            report("waiting for its tracker")
            await asyncio.wait([opening])
        if spec.tracking.mlflow:
            provisioned.relay = await self._relaying.relay_for(asked.job)

        own = not manifest.resumed_from or (run.path / "outputs.json").exists()
        earlier = run if own else context.run_folder(manifest.resumed_from or "")
        outputs = await asyncio.to_thread(earlier.outputs)
        provisioned.checkpoint = newest_checkpoint(spec, outputs)
        linked = own and member.machine.is_head
        size = manifest.code.bytes + (0 if linked else sum(o.size for o in outputs.values()))
        report("filling its workspace" if size > LARGE else None)
        order = order_for(manifest, asked.attempt, member.facts, provisioned, context.settings)
        work.staging = True
        await member.call(stage_attempt, order, member.facts, member.content, manifest.code.tree)
        if outputs:
            await restore_outputs(earlier, outputs, member, work.folder, own)
        if spec.sandbox.requested:
            await member.call(hand_over, order, member.facts)
        if spec.resources.any_gpu:
            await self._nodes.check_gpus_of(member)
        work.prepared = Prepared(order, manifest.environment, time.monotonic() - began)

    async def _freeze(self, job: str, snapshot: SnapshotRecord) -> None:
        context = self._context
        async with context.admitting.together():
            source = context.ledger.get(context.ledger.one_job(snapshot.job or "")).manifest
            run, results = context.run_folder(source.id), source.results or Results()
            tree = await asyncio.to_thread(freeze_results, run, results, context.content)
            snapshot.id, snapshot.files, snapshot.bytes = tree.id, tree.file_count, tree.size
            with context.ledger.edit(job) as record:
                record.manifest.snapshot = snapshot
