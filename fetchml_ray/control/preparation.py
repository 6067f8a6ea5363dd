"""Making a job ready on a node while it is still queued, so that no slot waits for it."""

import asyncio
import sqlite3
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from pathspec import GitIgnoreSpec

from fetchml_ray.control.builds import Builds
from fetchml_ray.control.cluster import NodeLost
from fetchml_ray.control.context import Context, log
from fetchml_ray.control.nodes import Member, Nodes
from fetchml_ray.control.provisioning import LARGE, Provisioner
from fetchml_ray.control.transfer import restore_outputs
from fetchml_ray.model.errors import FetchError, Unreachable
from fetchml_ray.model.outputs import FILE, Outputs
from fetchml_ray.model.spec import JobSpec
from fetchml_ray.model.states import Reason
from fetchml_ray.node.building import BuildFailed
from fetchml_ray.node.environments.install import Installed
from fetchml_ray.node.folders import AttemptFolder
from fetchml_ray.node.images import Image
from fetchml_ray.node.reaper import discard
from fetchml_ray.node.stage import stage_attempt
from fetchml_ray.scheduling.events import PrepareFailed, Preparing
from fetchml_ray.scheduling.instructions import Prepare
from fetchml_ray.scheduling.jobs import Site


@dataclass
class Prepared:
    image: Image | None = None
    environment: Installed | None = None
    checkpoint: str | None = None


@dataclass
class _Work:
    member: Member
    folder: AttemptFolder
    prepared: Prepared
    task: asyncio.Task[None] | None = None
    staging: bool = False
    """It is writing into the folder, so it must end before the folder can be removed."""


class Preparations:
    def __init__(self, context: Context, nodes: Nodes) -> None:
        self._context, self._nodes = context, nodes
        self.builds = Builds(context)
        self._work: defaultdict[str, dict[str, _Work]] = defaultdict(dict)

    def begin(self, order: Prepare) -> None:
        member = self._nodes.members[order.node]
        # The node left and came back while the job was being prepared on it.
        if (earlier := self._work[order.job].get(order.node)) and earlier.task:
            earlier.task.cancel()
        work = _Work(member, member.facts.work.attempt(order.job, order.attempt), Prepared())
        work.task = self._context.spawn(self._run(order, work))
        self._work[order.job][order.node] = work

    def result(self, job: str, node: str) -> Prepared:
        return self._work[job][node].prepared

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
        with suppress(NodeLost, FetchError, OSError):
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
        except BuildFailed as error:
            fail(Reason.ENVIRONMENT_FAILED, str(error))
        except Exception as error:
            log.exception("job %s could not be prepared", order.job)
            fail(Reason.START_FAILED, f"it could not be prepared on {order.node}: {error}")
        else:
            self._context.feed(Preparing(order.job, order.attempt, order.node, Site(ready=True)))

    async def _prepare(self, order: Prepare, work: _Work) -> None:
        context, member, prepared = self._context, work.member, work.prepared
        record = context.ledger.get(order.job)
        manifest, spec = record.manifest, record.manifest.job_spec()
        run = context.run_folder(order.job)
        await asyncio.to_thread(run.create)
        site = Site()

        def report(slow: str | None) -> None:
            nonlocal site
            if slow != site.slow:
                site = Site(slow=slow)
                context.feed(Preparing(order.job, order.attempt, order.node, site))

        shared = Provisioner(context, self.builds, member, manifest, spec, run.build_log, report)
        await shared.tree(manifest.code.tree, "its code")
        if manifest.image:
            prepared.image = await shared.image(manifest.image)
        if manifest.environment.inputs:
            prepared.environment = await shared.environment()

        own = not manifest.resumed_from or (run.path / "outputs.json").exists()
        earlier = run if own else context.run_folder(manifest.resumed_from or "")
        outputs = await asyncio.to_thread(earlier.outputs)
        linked = own and member.machine.is_head
        size = manifest.code.bytes + (0 if linked else sum(o.size for o in outputs.values()))
        report("filling its workspace" if size > LARGE else None)
        work.staging = True
        cache = member.facts.work.cache(manifest.user)
        await member.call(stage_attempt, work.folder, member.content, manifest.code.tree, cache)
        if outputs:
            await restore_outputs(earlier, outputs, member, work.folder, own)
        if manifest.resources.gpus or manifest.resources.gpu_memory:
            await self._nodes.check_gpus_of(member)
        prepared.checkpoint = newest_checkpoint(spec, outputs)


def newest_checkpoint(spec: JobSpec, outputs: Outputs) -> str | None:
    """Only what an attempt made counts, and never a file that came with the code."""
    if not spec.resume:
        return None
    pattern = spec.resume.if_exists
    workdir = "workspace" if spec.workdir == "." else f"workspace/{spec.workdir}"
    in_results = pattern.removeprefix("{results_dir}/")
    places = [f"/results/{in_results}"] + [f"/{workdir}/{pattern}"] * (in_results == pattern)
    matcher = GitIgnoreSpec.from_lines(places)
    # The pattern may name a folder of files, and then the folder is the checkpoint.
    matches: dict[str, int] = {}
    for path, output in outputs.items():
        if output.kind == FILE and matcher.match_file(path):
            while matcher.match_file(parent := path.rpartition("/")[0]) and parent.count("/"):
                path = parent
            matches[path] = max(matches.get(path, 0), output.modified_ns)
    return max(matches, key=lambda path: (matches[path], path), default=None)
