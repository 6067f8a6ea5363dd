"""Keeping the ledger writable when the home's disk fills up."""

import shutil
from contextlib import suppress

from fetchml_ray.model.errors import Refused
from fetchml_ray.model.files import write_whole
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Settings
from fetchml_ray.model.units import MB, format_size

_RESERVE = 8 * MB


def check_room(home: Home, settings: Settings, incoming: int = 0) -> None:
    free = shutil.disk_usage(home.path).free
    if free - incoming < settings.min_free_disk:
        raise Refused(
            f"the disk under {home.path} is full: {format_size(free)} is free, and new jobs must "
            f"leave {format_size(settings.min_free_disk)} (min_free_disk). Free some space."
        )


def tend_reserve(home: Home) -> None:
    """Keeps a file to give up, so that the jobs already accepted can still be finalized."""
    reserve, free = home.path / "reserve", shutil.disk_usage(home.path).free
    with suppress(OSError):
        if free < MB:
            reserve.unlink(missing_ok=True)
        elif free > 4 * _RESERVE and not reserve.exists():
            write_whole(reserve, bytes(_RESERVE), durable=False)
