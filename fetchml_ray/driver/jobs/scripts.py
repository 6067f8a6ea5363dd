"""Looking into the shell scripts of a job's code that its command runs."""

import posixpath
import re
from collections.abc import Iterator

from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import Tree
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.system.units import MB

_LAUNCHERS = re.compile(
    rb"torchrun|torch\.distributed\.(run|launch)|accelerate\s+launch|deepspeed\s|mpirun"
)
_MAX_WORDS = 50


def scripts_run(store: BlobStore, tree: Tree, spec: JobSpec) -> Iterator[tuple[str, bytes]]:
    """The path and content of each that is a shell script, or is run through its first line."""
    words = (spec.shell or "").split() or spec.argv()
    for at, word in enumerate(words[:_MAX_WORDS]):
        item = tree.items.get(path := posixpath.normpath(posixpath.join(spec.workdir, word)))
        if (
            item
            and item.is_file
            and item.size < MB
            and (not at or path.endswith((".sh", ".bash", ".slurm", ".sbatch")))
        ):
            yield path, store.read(item.content)


def starts_workers(store: BlobStore, tree: Tree, spec: JobSpec) -> bool:
    """Whether the job starts several processes through a launcher."""
    texts = (
        " ".join([*spec.argv(), ""]).encode(),
        *(text for _, text in scripts_run(store, tree, spec)),
    )
    return any(map(_LAUNCHERS.search, texts))
