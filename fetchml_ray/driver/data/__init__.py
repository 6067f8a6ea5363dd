"""Stored code and data, jobs' logs and results, and moving them to and from nodes."""
