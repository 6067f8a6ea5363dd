"""The Python API. It speaks HTTP to the driver and never imports ray."""
