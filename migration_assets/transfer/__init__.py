"""Plans each table's way to the target, and moves partitions from export to check."""
