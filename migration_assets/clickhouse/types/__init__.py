"""SQL text that hashes, carries and converts values of any ClickHouse type. No I/O.

Types are strings, as `system.columns` prints them. Run the SQL under `TYPE_SETTINGS`.
"""

from migration_assets.clickhouse.types.changes import TypeChange, convert, misfit, type_change
from migration_assets.clickhouse.types.digest import row_digest
from migration_assets.clickhouse.types.old_calendar import outside_old_calendar
from migration_assets.clickhouse.types.parser import DataType, parse_type
from migration_assets.clickhouse.types.settings import TYPE_SETTINGS, format_settings
from migration_assets.clickhouse.types.time_zones import pin_time_zone, same_type
from migration_assets.clickhouse.types.wire import WireColumn, wire_column

__all__ = [
    "TYPE_SETTINGS",
    "DataType",
    "TypeChange",
    "WireColumn",
    "convert",
    "format_settings",
    "misfit",
    "outside_old_calendar",
    "parse_type",
    "pin_time_zone",
    "row_digest",
    "same_type",
    "type_change",
    "wire_column",
]
