"""Definitions with no rows of their own."""

from migration_assets.clickhouse.sql_text import split_clauses
from migration_assets.clickhouse.system_tables import Entry
from migration_assets.model.catalogue import SchemaObject
from migration_assets.model.table import TableName


def as_object(entry: Entry) -> SchemaObject | str:
    """The object, or why it cannot be migrated."""
    return SchemaObject(entry.name, entry.engine, entry.statement)


def hidden_table_of(entry: Entry) -> TableName | None:
    """Where a materialized view with no TO keeps its rows."""
    if entry.engine != "MaterializedView" or "TO" in split_clauses(entry.statement, ("TO", "AS")):
        return None
    has_uuid = not entry.uuid.startswith("`")
    table = f".inner_id.{entry.uuid}" if has_uuid else f".inner.{entry.name.table}"
    return TableName(entry.name.database, table)
