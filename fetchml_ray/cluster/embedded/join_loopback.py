"""`ray start` for a second node on this machine's loopback.

The setting that keeps Ray on loopback also makes `ray start` refuse to join a head. Only that one
check is told otherwise: Ray's processes keep the setting.
"""

from types import SimpleNamespace

from ray._private import ray_constants
from ray.scripts import scripts

if __name__ == "__main__":
    constants = SimpleNamespace(**{**vars(ray_constants), "ENABLE_RAY_CLUSTER": True})
    vars(scripts)["ray_constants"] = constants
    scripts.main()
