"""Jobs' logs and results on the head: collecting, restoring, hashing and removing them."""

from pathlib import Path

from anyio.to_thread import run_sync

from fetchml_ray.driver.data.collect import Collected, collect_outputs
from fetchml_ray.driver.data.transfer import send_outputs
from fetchml_ray.driver.metrics import Metrics
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.model.manifest import Manifest, Results
from fetchml_ray.model.outputs import Outputs, link_stays_inside
from fetchml_ray.store.runs import RunFolder, RunFolders
from fetchml_ray.system.files import remove_tree
from fetchml_ray.system.scan import FILE, LINK, SPECIAL
from fetchml_ray.system.text import printable

_MAX_LISTED = 100


class ArtifactStore:
    def __init__(self, runs: RunFolders, metrics: Metrics) -> None:
        self._runs, self._metrics = runs, metrics

    def run_folder(self, job: str) -> RunFolder:
        return self._runs.of(job)

    async def collect(self, job: str, number: int, node: Node, ended: bool) -> Collected:
        """Makes the run folder match what the attempt has written."""
        folder, run = node.folder(job, number), self._runs.of(job)
        return await collect_outputs(node, folder, run, ended, self._metrics)

    async def to_resume_from(self, manifest: Manifest) -> tuple[RunFolder, Outputs]:
        """What the job's next attempt starts with: its own files, else those of the job it resumes."""
        run = self._runs.of(manifest.id)
        if manifest.resumed_from and not (run.path / "outputs.json").exists():
            run = self._runs.of(manifest.resumed_from)
        return run, await run_sync(run.outputs)

    async def restore(
        self, run: RunFolder, outputs: Outputs, node: Node, folder: Path, link: bool
    ) -> None:
        await send_outputs(run, outputs, node, folder, link, self._metrics)

    async def summarize(self, job: str, collected: Collected) -> Results:
        """The manifest's account of what is kept, without hashes."""
        kept, skipped = await run_sync(self._runs.of(job).outputs), {}
        for path, output in kept.items():
            if output.kind == SPECIAL:
                skipped[path] = "not a regular file"
            elif output.kind == LINK and not link_stays_inside(path, output.target):
                skipped[path] = f"a link that leads outside, to {output.target}"
        sizes = [output.size for output in kept.values() if output.kind == FILE]
        return Results(
            files=len(sizes),
            bytes=sum(sizes),
            complete=not collected.problems,
            partial=_first_few(collected.problems),
            skipped=_first_few(skipped),
        )

    async def remove(self, job: str) -> None:
        await run_sync(remove_tree, self._runs.of(job).path)


def _first_few(notes: dict[str, str]) -> dict[str, str]:
    listed = {printable(path): printable(notes[path]) for path in sorted(notes)[:_MAX_LISTED]}
    if len(notes) > _MAX_LISTED:
        listed["..."] = f"and {len(notes) - _MAX_LISTED} more"
    return listed
