"""An attempt's folder: filling it, reading from it and removing it."""
