"""ClickHouse as a source: one node, a list of shards, or a Distributed table."""
