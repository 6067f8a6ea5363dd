"""`ray start` for a second node on this machine's loopback."""

from fetchml_ray.cluster.compat import ray_start_beside_head

if __name__ == "__main__":
    ray_start_beside_head()
