"""Moves partitions from export to check, and publishes them."""
