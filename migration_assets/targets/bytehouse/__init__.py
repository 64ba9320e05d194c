"""ByteHouse Cloud Data Warehouse, by way of what it shares with ClickHouse."""
