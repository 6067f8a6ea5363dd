"""The `fetchml` command."""
