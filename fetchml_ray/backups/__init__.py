"""Consistent, incremental copies of a home, and bringing one up again."""
