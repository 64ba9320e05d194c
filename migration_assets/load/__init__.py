"""Exports, stages, checks and publishes partitions."""
