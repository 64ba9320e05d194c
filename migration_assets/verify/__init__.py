"""Compares source and target as they are now.

`runner` is the `verify` command: it compares definitions, and checksums by way of `compare`.
`diff` finds the rows that differ. `transforms` holds what both need for transformed rows.
"""
