"""The old path, for tests that still use it."""

from migration_assets.targets.clickhouse.cdc import ClickHouseChangeApplier

__all__ = ["ClickHouseChangeApplier"]
