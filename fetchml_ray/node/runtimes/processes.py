"""A keeper of release 0.1.0 imports this when its job ends."""

from fetchml_ray.system.processes import end_all

__all__ = ["end_all"]
