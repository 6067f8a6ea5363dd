"""Giving each Ray node a work folder of its own."""

from collections.abc import Collection
from itertools import count
from pathlib import Path

from fetchml_ray.protocol.work_folder import WorkFolder
from fetchml_ray.system.files import locked, write_whole


def claim_work_folder(base: Path, home_id: str, node_id: str, live: Collection[str]) -> WorkFolder:
    """Returns this Ray node's work folder, claiming one that no `live` node owns if it has none."""
    base.mkdir(parents=True, exist_ok=True, mode=0o700)
    with locked(base / "lock"):
        owners = {file.parent: file.read_text() for file in base.glob("*/owner")}
        mine = [path for path, owner in owners.items() if owner == node_id]
        candidates = (base / f"{home_id}-{number}" for number in count(1))
        path = mine[0] if mine else next(p for p in candidates if owners.get(p) not in live)
        write_whole(path / "owner", node_id)
    return WorkFolder(path, home_id)
