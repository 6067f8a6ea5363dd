"""A launch of release 0.1.0 runs this to remove its container."""

import runpy

if __name__ == "__main__":
    runpy.run_module("fetchml_ray.runner.docker", run_name="__main__")
