"""Reading a job's declared dependencies, and the lock that they resolve to."""
