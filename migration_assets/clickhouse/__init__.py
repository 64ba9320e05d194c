"""What ClickHouse sources and targets share: connections, definitions, checksums and files.

The modules here build on `row_hashes`, which builds on `types`, which builds on `sql`.
"""
