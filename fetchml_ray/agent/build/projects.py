"""Installing the project itself, as `-e .` does, without touching the shared environment.

It is built once for each version of the code, in a scratch copy. Each attempt then gets the small
result, with the scratch copy's path replaced by that of its own workspace.
"""

import os
import shutil
from pathlib import Path
from typing import Any

from fetchml_ray.agent.build.folder import BuildFolder
from fetchml_ray.agent.build.installer import Installer
from fetchml_ray.agent.cache.entry import CacheEntry
from fetchml_ray.content.blobs import BlobStore
from fetchml_ray.content.tree import read_tree, write_tree
from fetchml_ray.protocol.attempt_folder import AttemptFolder
from fetchml_ray.protocol.facts import InImage, NodeFacts
from fetchml_ray.system.scan import FILE, scan_folder

_SITECUSTOMIZE = "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"
"""Python reads .pth files only in site folders, and PYTHONPATH does not make one."""


def build_projects(
    build: BuildFolder,
    facts: NodeFacts,
    entry: CacheEntry,
    store: BlobStore,
    tree: str,
    projects: list[str],
    target: Path | InImage,
) -> Any:
    """Installs the projects in a scratch copy of the code, and caches the files that result."""
    with entry.making() as lock_fd, build.scratch() as code, build.scratch() as site:
        write_tree(store, read_tree(store, tree), code)
        before = scan_folder(code).found
        arguments = [
            "install",
            "--no-deps",
            f"--target={site}",
            *(f"--editable=./{p}" for p in projects),
        ]
        Installer(build, facts, target, lock_fd).pip(
            arguments, "the project could not be installed", code
        )
        (site / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        shutil.copytree(site, entry.path / "site")
        (entry.path / "built").mkdir()
        # Extension modules and version files are made in place, beside the sources.
        for path, info in scan_folder(code).found.items():
            if info.kind == FILE and path not in before and not path.startswith("build/"):
                (entry.path / "built" / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(code / path, entry.path / "built" / path)
        return entry.publish({"built_in": str(code)})


def add_projects(entry: CacheEntry, folder: AttemptFolder, workspace: str) -> None:
    """Copies built projects into an attempt's folder. `workspace` is the path that the job sees."""
    shutil.copytree(entry.path / "built", folder.workspace, dirs_exist_ok=True)
    site = shutil.copytree(entry.path / "site", folder.job / "site")
    old, new = os.fsencode(entry.published()["built_in"]), os.fsencode(workspace)
    for file in Path(site).rglob("*"):
        if file.suffix in (".pth", ".py", ".json", ".egg-link"):
            file.write_bytes(file.read_bytes().replace(old, new))
