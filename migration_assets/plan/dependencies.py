"""Finds and renames the dictionaries and other tables that a table's definition names."""

from dataclasses import replace

from migration_assets.clickhouse.object_mentions import Rewriter, Role, mentions
from migration_assets.config.settings import MigrationSettings
from migration_assets.model.table import Table, TableName


def expected_name(settings: MigrationSettings, name: TableName) -> TableName:
    """Returns a table's name on the target: for an excluded one, where its pattern would put it."""
    matching = (entry for entry in reversed(settings.tables) if entry.pattern.matches(name))
    entry = settings.entry_for(name) or next(matching, None)
    return entry.target_of(name) if entry else name


def needs_of(table: Table) -> set[TableName]:
    """Returns the tables and dictionaries that the table's defaults, indexes and TTL read."""
    texts = [*(c.default for c in table.columns), *table.elements, table.ttl]
    return {
        name
        for text in filter(None, texts)
        for name, role in mentions(text, table.name.database)
        if role is Role.READS
    }


def with_target_names(settings: MigrationSettings, table: Table) -> Table:
    """Returns the table with the target's names for the tables and dictionaries that it reads."""

    def rename(name: TableName, role: Role) -> TableName:
        return expected_name(settings, name) if role is Role.READS else name

    def rewritten(sql: str) -> str:
        return sql and Rewriter(sql, table.name.database, rename).text

    if not needs_of(table):
        return table
    return replace(
        table,
        columns=tuple(replace(c, default=rewritten(c.default)) for c in table.columns),
        elements=tuple(map(rewritten, table.elements)),
        ttl=rewritten(table.ttl),
    )
