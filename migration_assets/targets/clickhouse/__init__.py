"""ClickHouse as a target: one node, or local and Distributed tables on a cluster."""
