"""Refusing new work before the home's disk fills up."""

import shutil

from fetchml_ray.model.errors import Refused
from fetchml_ray.model.home import Home
from fetchml_ray.model.settings import Settings
from fetchml_ray.system.units import format_size


def check_room(home: Home, settings: Settings, incoming: int = 0) -> None:
    free = shutil.disk_usage(home.path).free
    if free - incoming < settings.min_free_disk:
        raise Refused(
            f"the disk under {home.path} is full: {format_size(free)} is free, and new jobs must "
            f"leave {format_size(settings.min_free_disk)} (min_free_disk). Free some space."
        )
