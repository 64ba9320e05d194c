"""Drops a target table. On a cluster that takes several steps, which a later run can finish."""

from dataclasses import dataclass
from typing import Literal

from migration_assets.model.row_sync import OWN_COLUMNS
from migration_assets.model.table import Table, TableName
from migration_assets.staging.keys import folder
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.migration import Migration


@dataclass(frozen=True, kw_only=True)
class _Dropping:
    format: Literal[1] = 1
    table: Table


def has_additions(migration: Migration, table: Table) -> bool:
    """Whether it has columns or indexes that this migration did not make."""
    recorded = Receipts(migration.bucket, table).written_columns()
    ours = OWN_COLUMNS.union(field.name for field in (recorded.fields if recorded else ()))
    return bool(table.elements) or any(column.name not in ours for column in table.columns)


def drop(migration: Migration, table: Table) -> None:
    migration.bucket.write(_key(table.name), _Dropping(table=table))
    finish_drop(migration, table.name)


def finish_drop(migration: Migration, name: TableName) -> None:
    """For a table that seems to be gone: its shards may not be."""
    if dropping := migration.bucket.read(_key(name), _Dropping):
        migration.target.patcher().drop(dropping.table)
        migration.bucket.delete([_key(name)])


def _key(name: TableName) -> str:
    return f"{folder('receipts', str(name))}dropping.json"
