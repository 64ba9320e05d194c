"""Between two ClickHouse servers: the fastest scheme, and the only one for every type."""

from migration_assets.clickhouse.types import row_hash

__all__ = ["SCHEME", "row_hash"]

SCHEME = "clickhouse-1"
