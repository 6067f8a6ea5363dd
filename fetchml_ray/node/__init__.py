"""What happens on one machine, as plain functions."""
