"""A job's saves: the checkpoints that it has written, each with what is known about it."""

import re
from dataclasses import dataclass, replace
from typing import Final, Literal

SaveState = Literal["whole", "unproven", "torn", "failed"]
WHOLE: Final = "whole"
"""There is evidence that the job finished it."""
UNPROVEN: Final = "unproven"
"""Nothing shows whether the job finished it. It is resumed from, and the save before it is kept."""
TORN: Final = "torn"
"""There is evidence that the job has not finished it."""
FAILED: Final = "failed"
"""It was unproven, and an attempt that resumed from it failed before it saved again."""

NUMBER = re.compile(r"[0-9]{1,40}")
Order = tuple[int, list[int]]


@dataclass(frozen=True)
class Save:
    """One checkpoint: a file, a folder, or several files that are only of use together."""

    path: str
    """In the run folder. Of several files, the first."""
    state: SaveState
    evidence: str
    """Why it has that state, in words."""
    saved_ns: int
    """When its last file was written, by the head's clock."""
    attempt: int
    """The one that wrote it, or 0 if it is from the job that this one resumes."""
    series: str
    """Equal for saves that take over from one another."""
    files: tuple[str, ...]
    attached: tuple[str, ...] = ()
    """Other paths that change with it, such as a link to it."""
    lacks_files: bool = False
    """It has less than another save of its series."""
    owns_folder: bool = False
    """Its path is a folder that holds nothing but it."""

    @property
    def order(self) -> Order:
        """Sorts saves from the oldest. A file system's clock may give two the same time."""
        return self.saved_ns, [int(digits) for digits in NUMBER.findall(self.path)]

    @property
    def paths(self) -> tuple[str, ...]:
        return *self.files, *self.attached

    @property
    def is_usable(self) -> bool:
        return self.state in (WHOLE, UNPROVEN)

    def moved(self, old_prefix: str, new_prefix: str) -> "Save":
        """Returns the same save in another part of the run folder."""

        def move(path: str) -> str:
            return new_prefix + path.removeprefix(old_prefix)

        return replace(
            self,
            path=move(self.path),
            files=tuple(map(move, self.files)),
            attached=tuple(map(move, self.attached)),
        )
