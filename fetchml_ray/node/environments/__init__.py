"""From a dependency file to a lock to a cached environment."""
