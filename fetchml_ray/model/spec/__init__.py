"""The job spec: the keys that users write, and their validation."""
