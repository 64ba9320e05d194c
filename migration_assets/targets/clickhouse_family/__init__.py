"""What ClickHouse and its forks share: scratch tables, locks, appends, reads and seals."""
