"""Storing folders as content-addressed trees, and writing them out again."""
