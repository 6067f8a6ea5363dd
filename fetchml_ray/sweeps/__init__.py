"""Which trial comes next, and which is not worth finishing. Nothing here does I/O."""
