"""Trackers behind one small interface. None of their libraries is imported by the driver."""
