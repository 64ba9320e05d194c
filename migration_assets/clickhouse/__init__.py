"""What ClickHouse sources and targets share: connections, SQL text and types."""
