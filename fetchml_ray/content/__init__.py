"""Folders as content-addressed trees, and back."""
