"""Telling a job's checkpoints from its logs, by their names."""

import re
from collections.abc import Iterable, Iterator

from pathspec import GitIgnoreSpec

from fetchml_ray.model.outputs import Outputs
from fetchml_ray.model.spec.job import JobSpec
from fetchml_ray.system.scan import FILE, LINK, PathInfo
from fetchml_ray.system.units import KB

_LOG = re.compile(r"tfevents|\.(log|txt|csv|tsv|jsonl|ndjson|out|err|wandb)$|^(log|stdout|stderr)$")
_WEIGHTS = re.compile(
    r"\.(pt|pth|ckpt|bin|safetensors|distcp|h5|keras|msgpack|pkl|pickle|joblib|index|data-\d+-of-\d+)"
    r"(\.tar)?$"
)
_CHECKPOINT_FOLDER = re.compile(
    r"(checkpoint|ckpt)(?!s)|(step|epoch|iter)[a-z]*[-_=]?\d|^(last|latest|best)\b", re.IGNORECASE
)
_POINTER = re.compile(r"latest|last|best|checkpoint", re.IGNORECASE)


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def folders_above(path: str) -> Iterator[str]:
    """From the nearest, without the area's own folder."""
    while "/" in (path := parent_of(path)):
        yield path


class Checkpoints:
    """Groups one job's files into checkpoints, each a file or a folder that only counts whole."""

    def __init__(self, spec: JobSpec, paths: Iterable[str]) -> None:
        self._resumed = _resume_matcher(spec)
        self._with_weights = {parent_of(path) for path in paths if _WEIGHTS.search(path)}
        self._named: dict[str, str | None] = {}

    def named_folder(self, path: str) -> str | None:
        """The outermost folder above it that has a checkpoint's name, or that `resume` names."""
        if (parent := parent_of(path)) not in self._named:
            fitting = [
                folder
                for folder in folders_above(path)
                if _CHECKPOINT_FOLDER.search(_name(folder)) or self._resumed.match_file(folder)
            ]
            self._named[parent] = fitting[-1] if fitting else None
        return self._named[parent]

    def group(self, path: str) -> str:
        """The folder that must be whole for this file to be of use, or else the file itself."""
        parent = parent_of(path)
        beside_weights = "/" in parent and parent in self._with_weights
        return self.named_folder(path) or (parent if beside_weights else path)

    def is_checkpoint(self, path: str) -> bool:
        own = _WEIGHTS.search(path) or self._resumed.match_file(path)
        return not self.is_log(path) and (bool(own) or self.group(path) != path)

    def is_log(self, path: str) -> bool:
        """Whether the file is of use at any length."""
        if not _LOG.search(name := _name(path)) or name.startswith("latest"):
            return False
        if self.named_folder(path):
            return not name.endswith(".txt")
        return not self._resumed.match_file(path)

    def is_pointer(self, path: str, info: PathInfo) -> bool:
        """Whether it may name a checkpoint beside it, as DeepSpeed's `latest` does."""
        named = _POINTER.match(_name(path)) and not _WEIGHTS.search(path)
        return info.kind == LINK or bool(info.kind == FILE and info.size < KB and named)


def newest_checkpoint(spec: JobSpec, outputs: Outputs) -> str | None:
    """Only what an attempt made counts, and never a file that came with the code."""
    matcher = _resume_matcher(spec)
    # The pattern may name a folder of files, and then the folder is the checkpoint.
    matches: dict[str, int] = {}
    for path, output in outputs.items():
        if output.kind == FILE and matcher.match_file(path):
            while matcher.match_file(parent := parent_of(path)) and parent.count("/"):
                path = parent
            matches[path] = max(matches.get(path, 0), output.modified_ns)
    return max(matches, key=lambda path: (matches[path], path), default=None)


def _resume_matcher(spec: JobSpec) -> GitIgnoreSpec:
    if not spec.resume:
        return GitIgnoreSpec.from_lines([])
    pattern = spec.resume.if_exists
    workdir = "workspace" if spec.workdir == "." else f"workspace/{spec.workdir}"
    in_results = pattern.removeprefix("{results_dir}/")
    places = [f"/results/{in_results}"] + [f"/{workdir}/{pattern}"] * (in_results == pattern)
    return GitIgnoreSpec.from_lines(places)


def _name(path: str) -> str:
    return path.rpartition("/")[2]
