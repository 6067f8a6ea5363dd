"""What runs once on each node, at the driver's request."""
