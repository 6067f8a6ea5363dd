"""The result of resolving: everything needed to install the same packages again."""

import json
from dataclasses import asdict, dataclass, field

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Lock:
    python: str | None
    """The Python version to build on, or None if conda or the image provides Python."""
    requirements: list[str]
    """The lines of a fully pinned requirements file."""
    flags: list[str] = field(default_factory=list)
    """Installer flags that a requirements file cannot express."""
    conda: list[str] = field(default_factory=list)
    """URLs of conda packages, each with its hash."""
    archives: dict[str, str] = field(default_factory=dict)
    """Hashes of the project's own files that the requirements name."""
    projects: list[str] = field(default_factory=list)
    """Folders of the project that are installed for each job, on top of the environment."""
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Lock":
        return cls(**json.loads(data))
