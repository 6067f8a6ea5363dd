"""`ray start`, as the embedded node runs it. The first argument says whether it joins on loopback."""

import sys

from fetchml_ray.cluster import compat
from fetchml_ray.cluster.embedded import worker_entry

START_TIMEOUT_S = 300
"""For each step of Ray's start. Its defaults of 30 to 60 s are too short for a busy machine."""
BESIDE_HEAD = "beside-head"

if __name__ == "__main__":
    if sys.argv.pop(1) == BESIDE_HEAD:
        compat.allow_joining_on_loopback()
    compat.wait_longer_for_raylet(START_TIMEOUT_S)
    compat.announce_agent_port_early()
    compat.start_workers_through(worker_entry.__file__, worker_entry.RAYS_SCRIPT)
    compat.run_ray_command()
