"""Building environments, images and projects on a node."""
