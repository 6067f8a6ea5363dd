"""Reading job files and settings from disk."""
