"""Compares source and target as they are now."""
