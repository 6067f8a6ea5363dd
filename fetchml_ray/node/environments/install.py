"""From a lock to a cached environment. One that lacks its `ready` file is never used."""

import json
import subprocess
import threading
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path

from uv import find_uv_bin

from fetchml_ray.content.blobs import BlobStore, digest_of
from fetchml_ray.content.tree import read_tree, write_tree
from fetchml_ray.model.files import locked, remove_tree, write_whole
from fetchml_ray.node.building import Workshop
from fetchml_ray.node.environments.lock import Lock
from fetchml_ray.node.facts import Facts

_READY = "fetchml-ready.json"
_COMPILED = "fetchml-compiled"
_compiling: set[Path] = set()


@dataclass(frozen=True)
class Installed:
    key: str
    python: str
    packages: dict[str, str]


def _folder(facts: Facts, lock: Lock) -> Path:
    identity = [lock.encode().decode(), asdict(facts.base_python), facts.platform]
    return facts.work.environments / digest_of(json.dumps(identity).encode())[:20]


def find_installed(facts: Facts, lock: Lock) -> Installed | None:
    folder = _folder(facts, lock)
    if not (folder / _READY).exists():
        return None
    if not (folder / _COMPILED).exists() and folder not in _compiling:
        _compiling.add(folder)
        threading.Thread(target=_compile, args=(folder,), daemon=True).start()
    return Installed(**json.loads((folder / _READY).read_bytes()))


def install(shop: Workshop, facts: Facts, store: BlobStore, tree: str, lock: Lock) -> Installed:
    folder, uv = _folder(facts, lock), find_uv_bin()
    # The tools share the lock, so one that outlives us cannot write into a later build.
    with locked(folder.with_suffix(".lock")) as held, shop.scratch() as scratch:
        if found := find_installed(facts, lock):
            return found
        remove_tree(folder)
        try:
            write_tree(store, read_tree(store, tree), scratch)
            (scratch / "fetchml-lock.txt").write_text("\n".join(lock.requirements))
            create = [
                uv,
                "venv",
                "--quiet",
                "--no-project",
                f"--python={facts.base_python.executable}",
            ]
            shop.run([*create, folder], "the environment could not be created", holding=held)
            fill = [
                uv,
                "pip",
                "install",
                "--no-deps",
                f"--python={folder}",
                "-r",
                "fetchml-lock.txt",
            ]
            shop.run(fill, "the packages could not be installed", cwd=scratch, holding=held)
        except BaseException:
            remove_tree(folder)
            raise
        found_in = distributions(path=[str(p) for p in folder.glob("lib/python*/site-packages")])
        packages = dict(sorted((each.name, each.version) for each in found_in))
        installed = Installed(folder.name, facts.base_python.version, packages)
        write_whole(folder / _READY, json.dumps(asdict(installed)))
    return find_installed(facts, lock) or installed


def _compile(folder: Path) -> None:
    """A job cannot write bytecode into its read-only environment, and imports are slow without.

    Compiling takes several times as long as installing, so the first job does not wait for it.
    """
    command = ["nice", "-n19", str(folder / "bin/python"), "-I", "-m", "compileall", "-qq"]
    if subprocess.run([*command, str(folder / "lib")], capture_output=True).returncode >= 0:
        write_whole(folder / _COMPILED, "", durable=False)
    _compiling.discard(folder)
