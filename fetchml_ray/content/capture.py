"""Reading a project folder into a tree."""

import heapq
import os
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fetchml_ray.content.blobs import digest_of_file
from fetchml_ray.content.ignore import Rules, rules_for
from fetchml_ray.content.tree import EXECUTABLE, FILE, FOLDER, LINK, MAX_ENTRIES, Item, Tree
from fetchml_ray.model.errors import Refused
from fetchml_ray.model.units import format_size

_FIX = "List what the job does not need in .fetchmlignore"
_MAX_DEPTH = 100


@dataclass(frozen=True)
class Capture:
    tree: Tree
    sources: dict[str, Path | bytes]
    """Where each blob's bytes are, the tree's own included."""
    notices: list[str] = field(default_factory=list)


def capture_nothing() -> Capture:
    tree = Tree({})
    return Capture(tree, {tree.id: tree.encoded})


def capture(
    folder: Path,
    max_size: int,
    leave_out: Collection[Path] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> Capture:
    if not folder.is_dir():
        raise Refused(f"the project folder {folder} does not exist")
    try:
        found = _list(folder, set(map(str, leave_out)))
        _check_size(folder, found, max_size)
        return _read(folder, found, progress)
    except OSError as error:
        raise Refused(f"cannot read {error.filename}: {error.strerror}. {_FIX}.") from None


def _list(folder: Path, leave_out: set[str]) -> dict[str, os.stat_result]:
    def walk(at: Path, prefix: str, rules: Rules) -> Iterator[tuple[str, os.stat_result]]:
        if prefix.count("/") > _MAX_DEPTH:
            raise Refused(f"{at} is nested over {_MAX_DEPTH} folders deep. {_FIX}.")
        rules = rules.entering(at)
        for entry in list(os.scandir(at)):
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.path not in leave_out and not rules.ignores(entry.path, is_folder):
                yield prefix + entry.name, entry.stat(follow_symlinks=False)
                if is_folder:
                    yield from walk(Path(entry.path), f"{prefix}{entry.name}/", rules)

    found: dict[str, os.stat_result] = {}
    for path, status in walk(folder, "", rules_for(folder)):
        found[path] = status
        if len(found) > MAX_ENTRIES:
            raise Refused(f"{folder} holds over {MAX_ENTRIES} files, such as {path}. {_FIX}.")
    return found


def _check_size(folder: Path, found: dict[str, os.stat_result], max_size: int) -> None:
    sizes = {path: s.st_size for path, s in found.items() if stat.S_ISREG(s.st_mode)}
    if (total := sum(sizes.values())) > max_size:
        largest = heapq.nlargest(5, sizes, key=sizes.__getitem__)
        raise Refused(
            f"{folder} holds {format_size(total)}, over the limit of {format_size(max_size)}. "
            "The largest files:\n"
            + "".join(f"  {format_size(sizes[path]):>9}  {path}\n" for path in largest)
            + f"{_FIX}, or raise max_code_size in the settings."
        )


def _read(
    folder: Path, found: dict[str, os.stat_result], progress: Callable[[str], None]
) -> Capture:
    items: dict[str, Item] = {}
    sources: dict[str, Path | bytes] = {}
    dangling = []
    for count, (path, status) in enumerate(found.items()):
        source = folder / path
        if count % 200 == 199:
            progress(f"reading {folder.name}: {count + 1} of {len(found)} files")
        if stat.S_ISDIR(status.st_mode):
            items[path] = Item(FOLDER)
        elif stat.S_ISREG(status.st_mode):
            digest = digest_of_file(source)
            kind = EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE
            items[path], sources[digest] = Item(kind, digest, status.st_size), source
        elif stat.S_ISLNK(status.st_mode):
            target = source.readlink()
            if not Path(os.path.realpath(source)).is_relative_to(folder):
                dangling.append(path)
            elif target.is_absolute():
                target = Path(os.path.relpath(os.path.realpath(source), source.parent))
            items[path] = Item(LINK, str(target))
    tree = Tree(items)
    notices = [
        f"{path!r} links outside the project folder; what it points to was not captured"
        for path in dangling[:5]
    ]
    return Capture(tree, {**sources, tree.id: tree.encoded}, notices)
