"""Cuts real training programs at each file operation of a save, and judges how their jobs resume."""
