"""The resolver's answer: all that is needed to install the same packages again."""

import json
from dataclasses import asdict, dataclass, field

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Lock:
    python: str
    """Its minor version."""
    requirements: list[str]
    """Lines of a requirements file that needs no resolving."""
    archives: dict[str, str] = field(default_factory=dict)
    """Hashes of the project's own files that those lines name."""
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Lock":
        return cls(**json.loads(data))
