"""Finding the uv workspace that a project folder is a member of."""

from contextlib import suppress
from pathlib import Path

import tomli


def workspace_of(folder: Path) -> Path | None:
    """Its root has the lock and the other members, so that is what a job of the member needs."""
    for root in folder.parents if (folder / "pyproject.toml").is_file() else ():
        with suppress(OSError, ValueError, KeyError, TypeError, NotImplementedError):
            workspace = tomli.loads((root / "pyproject.toml").read_text("utf-8-sig"))["tool"]["uv"][
                "workspace"
            ]
            members, excluded = (
                {
                    path.resolve()
                    for pattern in workspace.get(key, ())
                    for path in root.glob(pattern)
                }
                for key in ("members", "exclude")
            )
            return root if folder in members - excluded else None
    return None
