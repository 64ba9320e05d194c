"""What every SQL database needs as a source: partitions, checksums, exports and change tracking.

A connector implements the classes in `database` and `log`, and extends `Layout` and `SqlSource`.
For `sync: rows` it also extends `SqlChangeLog`.
"""
