"""A small `.git` folder for a job, in which git finds the commit, its tag and what has changed.

It has the commits back to the nearest tag, the list of the last one's files, and the committed content
of only those that were changed since. It has no remote, hook or credential.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from fetchml_ray.system.units import MB

_MAX_COMMITS = 5000
_MAX_CHANGED_BYTES = MB
"""Of a changed file's committed version, which only `git diff` needs."""
_MAX_CHANGED_FILES = 100
_CONFIG = "[core]\nrepositoryformatversion = {}\nbare = false\n[gc]\nauto = 0\n"
_SHA256 = "[extensions]\nobjectformat = sha256\n"


def repository_for(folder: Path) -> tuple[str | None, dict[str, bytes]]:
    """Returns the nearest tag and the files. There are none if git cannot make them."""
    with tempfile.TemporaryDirectory(prefix="fetchml-git-") as scratch:
        try:
            return _Packer(folder, Path(scratch)).pack()
        except (OSError, subprocess.CalledProcessError):
            return None, {}


class _Packer:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch

    def pack(self) -> tuple[str | None, dict[str, bytes]]:
        head, root, own = self._lines("rev-parse", "HEAD", "HEAD^{tree}", "HEAD:./")
        tag = next(iter(self._lines("describe", "--tags", "--abbrev=0", check=False)), None)
        since = [f"^refs/tags/{tag}^@"] if tag else []
        listed = self._lines(
            "rev-list", "--parents", f"--max-count={_MAX_COMMITS}", "HEAD", *since, "--"
        )
        parents = {commit: above for commit, *above in map(str.split, listed)}
        refs, objects = self._tags_on(set(parents)), {*parents, root, own}
        folders = map(str.split, self._lines("ls-tree", "-r", "-d", "--full-tree", own))
        objects |= {
            *refs.values(),
            *(row[2] for row in folders if row[1] == "tree"),
            *self._changed(),
        }
        branch = self._lines("symbolic-ref", "--quiet", "HEAD", check=False)
        refs |= dict.fromkeys(branch, head)
        if own != root:  # The job's folder is part of the repository, and stands in for all of it.
            refs[f"refs/replace/{root}"] = own
        cut_off = [commit for commit, above in parents.items() if not parents.keys() >= set(above)]
        texts = {
            "HEAD": f"ref: {branch[0]}\n" if branch else f"{head}\n",
            "config": _CONFIG.format(0) if len(head) == 40 else _CONFIG.format(1) + _SHA256,
            "packed-refs": "".join(f"{id} {name}\n" for name, id in sorted(refs.items())),
            "refs/heads/.keep": "",
        } | ({"shallow": "".join(f"{each}\n" for each in sorted(cut_off))} if cut_off else {})
        return tag, {name: os.fsencode(text) for name, text in texts.items()} | self._stored(
            objects, own
        )

    def _tags_on(self, commits: set[str]) -> dict[str, str]:
        rows = self._lines(
            "for-each-ref", "--format=%(refname) %(objectname) %(*objectname)", "refs/tags"
        )
        return {name: ids[0] for name, *ids in map(str.split, rows) if ids[-1] in commits}

    def _changed(self) -> list[str]:
        rows = self._lines(
            "diff-index", "--diff-filter=MD", "--ignore-submodules", "HEAD", "--", "."
        )
        ids = "".join(f"{row.split()[2]}\n" for row in rows[:_MAX_CHANGED_FILES])
        found = map(str.split, self._lines("cat-file", "--batch-check", given=ids) if ids else ())
        return [each[0] for each in found if len(each) == 3 and int(each[2]) <= _MAX_CHANGED_BYTES]

    def _stored(self, objects: set[str], tree: str) -> dict[str, bytes]:
        """The objects as one pack, and the index of the tree. The same ones give the same bytes."""
        given, index = "".join(f"{id}\n" for id in sorted(objects)), self._scratch / "index"
        pack = self._run(
            "pack-objects", "--quiet", "--window=0", "--no-reuse-delta", "--stdout", given=given
        )
        (self._scratch / "pack-job.pack").write_bytes(pack)
        self._run("index-pack", str(self._scratch / "pack-job.pack"))
        plain = "-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"
        self._run(*plain, "read-tree", tree, GIT_INDEX_FILE=str(index))
        packs = {
            f"objects/pack/{file.name}": file.read_bytes() for file in self._scratch.glob("pack-*")
        }
        return packs | {"index": index.read_bytes()}

    def _lines(self, *arguments: str, given: str = "", check: bool = True) -> list[str]:
        return os.fsdecode(self._run(*arguments, given=given, check=check)).splitlines()

    def _run(self, *arguments: str, given: str = "", check: bool = True, **variables: str) -> bytes:
        return subprocess.run(
            ["git", "--no-optional-locks", "-C", self._folder, *arguments],
            input=given.encode(),
            env={**os.environ, "GIT_NO_LAZY_FETCH": "1", **variables},
            capture_output=True,
            check=check,
        ).stdout
