"""Nothing else in this package may import these."""
