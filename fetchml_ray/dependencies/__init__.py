"""What a job's code says about its packages, and the lock that they are resolved to."""
