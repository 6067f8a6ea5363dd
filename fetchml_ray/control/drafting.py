"""From what was submitted to the records that would be stored, or to a refusal."""

import os
from pathlib import Path

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import Tree, read_tree
from fetchml_ray.model.command import fill
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.files import size_of
from fetchml_ray.model.manifest import Code, EnvironmentRecord, Granted, ImageRecord, Manifest, now
from fetchml_ray.model.settings import Settings
from fetchml_ray.model.spec import JobSpec, Resources
from fetchml_ray.model.submission import Entry, Submission
from fetchml_ray.model.text import printable
from fetchml_ray.model.units import format_size
from fetchml_ray.node.environments.declare import declare
from fetchml_ray.node.runtimes.plan import needs_container
from fetchml_ray.store.record import Record
from fetchml_ray.store.runs import RunFolder


class Drafter:
    """Checks each distinct tree and environment of a submission once. It changes nothing."""

    def __init__(self, store: BlobStore, runs: Path, settings: Settings, submission: Submission):
        self._store, self._runs, self._settings = store, runs, settings
        self._submission = submission
        self._trees: dict[str, Tree] = {}
        self._environments: dict[tuple[str, str], EnvironmentRecord | None] = {}

    def draft_all(self) -> list[Record]:
        return [self._draft(entry) for entry in self._submission.entries]

    def _draft(self, entry: Entry) -> Record:
        spec, tree = entry.spec, self._tree(entry.tree)
        if not tree.is_folder(spec.workdir):
            raise Refused(f"workdir: there is no folder {spec.workdir!r} in the captured code")
        if missing := [name for name in spec.secrets if name not in self._submission.secrets]:
            raise Refused(
                f"the secret {missing[0]} has no value; set that variable and submit again"
            )
        id = os.urandom(6).hex()
        run = RunFolder(self._runs / id)
        granted = self._granted(spec.resources)
        texts = spec.param_text()
        command = (
            ["sh", "-c", spec.shell] if spec.shell else [fill(a, texts) for a in spec.command or ()]
        )
        manifest = Manifest(
            id=id,
            name=spec.name or printable(Path(spec.code or "").name) or "job",
            user=self._submission.user,
            queue=self._settings.queue_named(spec.queue),
            priority=spec.priority,
            notices=entry.notices,
            command=command,
            params=spec.params,
            resources=granted,
            image=ImageRecord(reference=spec.image) if spec.image else None,
            code=Code(tree=entry.tree, source=spec.code, files=tree.file_count, bytes=tree.size),
            environment=self._environment(entry.tree, spec),
            submitted_at=now(),
            run_dir=str(run.path),
            results_dir=str(run.results),
            workspace_dir=str(run.workspace),
            spec=spec.model_dump(),
        )
        return Record(manifest=manifest, features=_features(spec, granted))

    def _tree(self, id: str) -> Tree:
        if id not in self._trees:
            tree, limit = read_tree(self._store, id), self._settings.max_code_size
            if tree.size > limit:
                raise Refused(f"the code is over max_code_size ({format_size(limit)})")
            for path, item in tree.files():
                stored = self._store.path(item.content)
                if size_of(stored) != item.size or not (item.size or stored.exists()):
                    raise Refused(f"{path!r} changed while it was being captured; submit again")
            self._trees[id] = tree
        return self._trees[id]

    def _environment(self, tree: str, spec: JobSpec) -> EnvironmentRecord:
        key = (tree, spec.environment.model_dump_json())
        if key not in self._environments:
            found = declare(self._store, self._tree(tree), spec.environment)
            self._environments[key] = (
                EnvironmentRecord(kind=found.kind, file=found.file, inputs=found.inputs)
                if found
                else None
            )
        record = self._environments[key]
        if record and spec.image:
            raise Refused("this version cannot install packages into an image")
        return (
            record.model_copy()
            if record
            else EnvironmentRecord(kind="image" if spec.image else "node")
        )

    def _granted(self, asked: Resources) -> Granted:
        gpus = asked.gpus
        if asked.gpu_slots:
            per_gpu = self._submission.gpu_slots_per_gpu or self._settings.gpu_slots_per_gpu
            gpus = asked.gpu_slots / per_gpu
            if gpus > 1 and gpus % 1:
                raise Refused(
                    f"gpu_slots: {asked.gpu_slots} slots at {per_gpu} to a GPU are {gpus:.3g} GPUs; "
                    f"ask for at most {per_gpu} slots, or for a multiple of {per_gpu}"
                )
        return Granted(
            cpus=asked.cpus or 1,
            cpus_capped=asked.cpus is not None,
            memory=asked.memory,
            gpus=gpus,
            gpu_memory=asked.gpu_memory,
            gpu_type=asked.gpu_type,
        )


def _features(spec: JobSpec, granted: Granted) -> list[str]:
    if not needs_container(spec):
        return []
    if not granted.gpus and not granted.gpu_memory:
        return ["podman"]
    return ["podman", "image-gpu" if spec.image else "podman-gpu"]
