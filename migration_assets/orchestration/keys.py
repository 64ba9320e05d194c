"""What a table is called in Dagster, which allows only letters, digits and underscores."""

import re

import dagster as dg

from migration_assets.model.hashing import short_hash
from migration_assets.model.table import TableName

CHECKS = {
    "schema": "The target has every copied column, in a type that holds its values.",
    "row_count": "The target has as many rows as the source.",
    "checksum": "Every value of every row is the same on both sides.",
}


def plain(name: str) -> str:
    safe = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if safe == name else f"{safe}_{short_hash(name)[:6]}"


def source_key(table: TableName) -> dg.AssetKey:
    return dg.AssetKey(["source", *map(plain, table)])


def export_key(table: TableName) -> dg.AssetKey:
    return dg.AssetKey(["export", *map(plain, table)])


def import_key(table: TableName) -> dg.AssetKey:
    return dg.AssetKey(["import", *map(plain, table)])


def table_id(table: TableName) -> str:
    """The name of its op and of its partitions. The hash tells a_b.c from a.b_c."""
    return f"{plain(table.database)}_{plain(table.table)}_{short_hash(*table)[:6]}"
