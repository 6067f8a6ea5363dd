"""Versioned data that crosses a process boundary. A reader ignores fields that it does not know."""
