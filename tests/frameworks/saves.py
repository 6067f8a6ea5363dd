"""The files of a run at one moment, and the saves among them."""

import hashlib
import re
from typing import NamedTuple

from tests.frameworks.programs import OUT


class Save(NamedTuple):
    path: str
    files: dict[str, bytes | None]
    """By path in the working folder. None stands for a folder."""

    @property
    def fingerprint(self):
        files = sorted((path, data) for path, data in self.files.items() if data is not None)
        return hashlib.sha256(repr((self.path, files)).encode()).hexdigest()[:16]

    def write(self, folder):
        for path, data in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            if data is None:
                (folder / path).mkdir(exist_ok=True)
            else:
                (folder / path).write_bytes(data)


def files_in(folder):
    return {
        str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes()
        for path in (folder / OUT).rglob("*")
    }


def saves_among(program, files_by_rank):
    """Returns the saves that the ranks' files make together, in the order of the numbers in their names."""
    files = {path: data for each in files_by_rank for path, data in each.items()}
    paths = sorted(
        filter(program.is_save, files), key=lambda path: [*map(int, re.findall(r"\d+", path))]
    )
    return [
        Save(
            path, {name: data for name, data in files.items() if f"{name}/".startswith(f"{path}/")}
        )
        for path in paths
    ]
