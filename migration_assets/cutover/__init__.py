"""Gives the verdict, seals the target, and cleans up afterwards."""
