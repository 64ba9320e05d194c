"""Between two ClickHouse servers: the fastest scheme, and the only one for every type."""

from migration_assets.clickhouse.types import row_digest

__all__ = ["SCHEME", "row_digest"]

SCHEME = "clickhouse-1"
