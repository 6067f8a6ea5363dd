"""The resolver's answer: all that is needed to install the same packages again."""

import json
from dataclasses import asdict, dataclass, field

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Lock:
    python: str | None
    """The version to build on. None where conda or the image brings Python."""
    requirements: list[str]
    """Lines of a requirements file that needs no resolving."""
    flags: list[str] = field(default_factory=list)
    """For the installer, where a requirements file has no way to say it."""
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
