"""The Ray node that a home starts for itself."""
