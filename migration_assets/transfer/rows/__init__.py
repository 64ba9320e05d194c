"""What `sync: rows` does beyond moving whole partitions."""
