"""Creating conda environments with micromamba or conda."""

import json
import os
import shutil
from pathlib import Path

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.model.errors import BuildFailed


def create(
    build: BuildFolder, prefix: Path, arguments: list[str], holding: int | None = None
) -> None:
    """Creates an environment at `prefix`. The tool inherits the lock descriptor `holding`."""
    names = (os.environ.get("MAMBA_EXE"), "micromamba", os.environ.get("CONDA_EXE"), "conda")
    if not (tool := next(filter(None, (name and shutil.which(name) for name in names)), None)):
        raise BuildFailed(
            "a conda environment needs micromamba or conda on the node's PATH. Install micromamba "
            "(one file, see mamba.readthedocs.io), then run `fetchml down` and `fetchml up`; "
            "or name another dependency file in environment.file"
        )
    command = [tool, "create", "--yes", "--quiet", "--prefix", str(prefix), *arguments]
    build.run(command, "the conda packages could not be installed", holding=holding)


def records_in(prefix: Path) -> list[dict[str, str]]:
    """Returns conda's record of each package installed in `prefix`."""
    return [json.loads(file.read_bytes()) for file in sorted(prefix.glob("conda-meta/*.json"))]
