"""A job's path: admit, then a runner that prepares, runs, monitors and finalizes it."""
