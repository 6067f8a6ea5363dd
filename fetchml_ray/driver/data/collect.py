"""Bringing an attempt's outputs from its node into the run folder. Every step may be repeated."""

import errno
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from fetchml_ray.driver.data.transfer import span_batches
from fetchml_ray.driver.metrics import Metrics
from fetchml_ray.driver.nodes.node import Node
from fetchml_ray.model.outputs import AREAS, Outputs, link_stays_inside, write_part
from fetchml_ray.protocol import calls
from fetchml_ray.protocol.calls import Span
from fetchml_ray.store.runs import RunFolder
from fetchml_ray.system.files import remove_path
from fetchml_ray.system.scan import FILE, FOLDER, LINK, scan_folder


@dataclass
class Collected:
    problems: dict[str, str] = field(default_factory=dict)
    """By path, why a file is missing or out of date."""
    retry: bool = False
    """The node still has something that the head does not."""


async def collect_outputs(
    node: Node, folder: Path, run: RunFolder, ended: bool, metrics: Metrics
) -> Collected:
    """On the head a file gets a second name in the run folder, and no byte is copied."""
    listing = await node.call(calls.ListOutputs(folder, ended))
    mirror = _Mirror(run, listing.found, Collected(listing.problems))
    needed = await run_sync(mirror.lay_out)
    try:
        if needed and node.machine.is_head:
            unlinked = await node.call(calls.LinkOutputs(folder, needed, run.path))
            mirror.linked({*needed} - {*unlinked})
            needed = unlinked
        for spans in span_batches(listing.found, needed):
            with metrics.transferring("to_head", sum(span[3] for span in spans)):
                answers = await node.call(calls.ReadOutputs(folder, spans))
            await run_sync(mirror.store, spans, answers)
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(mirror.finish)
    return mirror.collected


class _Mirror:
    """Makes the run folder match a listing. An old file goes only once all new ones are in."""

    def __init__(self, run: RunFolder, wanted: Outputs, collected: Collected) -> None:
        self._run, self._wanted, self.collected = run, wanted, collected
        self._draft = run.path / ".incoming"
        self._pending: set[str] = set()
        self._failed: set[str] = set()

    def _present(self) -> Outputs:
        return {
            f"{area}/{path}": output
            for area in AREAS
            for path, output in scan_folder(self._run.path, area).found.items()
        }

    def lay_out(self) -> list[str]:
        """Makes folders and links. Returns the files whose bytes must be fetched."""
        self._run.create()
        present = self._present()
        for path, output in sorted(self._wanted.items()):
            if output == present.get(path):
                continue
            target = self._run.path / path
            try:
                if path in present and not (present[path].kind == output.kind == FILE):
                    remove_path(target)
                if output.kind == FOLDER:
                    target.mkdir()
                elif output.kind == LINK and link_stays_inside(path, output.target):
                    target.symlink_to(output.target)
                elif output.kind == FILE:
                    self._pending.add(path)
            except OSError as error:
                self._fail(path, error)
        return sorted(self._pending)

    def linked(self, paths: set[str]) -> None:
        self._pending -= paths

    def store(self, spans: list[Span], answers: list[bytes | str]) -> None:
        for span, answer in zip(spans, answers, strict=True):
            path = span[0]
            if isinstance(answer, str):
                self._fail(path, answer)
            elif path not in self._failed:
                try:
                    if write_part(self._draft, span[1], span[2], answer):
                        self._draft.replace(self._run.path / path)
                        self._pending.discard(path)
                except OSError as error:
                    self._fail(path, error)
                    self._draft.unlink(missing_ok=True)

    def finish(self) -> None:
        """Removes what the job has deleted, and writes the list of outputs."""
        self._draft.unlink(missing_ok=True)
        present = self._present()
        if not self._pending and not self.collected.problems:
            for path in sorted(present.keys() - self._wanted.keys(), reverse=True):
                remove_path(self._run.path / path)
                del present[path]
        never_stored = {p: o for p, o in self._wanted.items() if o.kind not in (FILE, FOLDER)}
        try:
            self._run.write_outputs({**never_stored, **present})
        except OSError as error:
            self._fail("outputs.json", error)

    def _fail(self, path: str, cause: OSError | str) -> None:
        self._failed.add(path)
        if isinstance(cause, OSError):
            self.collected.retry |= cause.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = f"the head could not store it ({cause.strerror})"
        self.collected.problems[path] = cause
