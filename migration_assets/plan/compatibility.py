"""How far a target table behaves like its source."""

import re
from collections.abc import Sequence

from migration_assets.clickhouse.canonical_sql import canonical
from migration_assets.clickhouse.definition_items import same_item
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import (
    columns_in,
    rename_columns,
    same_expressions,
    tokens,
)
from migration_assets.clickhouse.types import pin_time_zone, same_type
from migration_assets.model.definitions import Item, Kind
from migration_assets.model.plan import CopiedColumn
from migration_assets.model.table import Table

# Functions that read a bare number or string in the server's own time zone.
_USES_SERVER_ZONE = re.compile(
    r"\b(toDate|toUnixTimestamp|fromUnixTimestamp|parseDate|toStartOf)", re.IGNORECASE
)
_NO_TIME = re.compile(r"(?!.*DateTime)")


class SchemaCompatibility:
    def __init__(self, source: Table, target: Table, columns: Sequence[CopiedColumn]) -> None:
        self._source, self._target = source, target
        self._copied = {column.source_name: column for column in columns}
        self._names = {column.source_name: column.target_name for column in columns}

    @property
    def aligned(self) -> bool:
        """Whether each source partition's rows land in the target partition of the same id."""
        key = self._source.partition_by
        if not self._same(key, self._target.partition_by):
            return False
        if self._source.time_zone == self._target.time_zone or not _USES_SERVER_ZONE.search(key):
            return True
        return not any(_NO_TIME.match(self._copied[name].type) for name in self._used_by(key))

    @property
    def merges_alike(self) -> bool:
        source, target = self._source, self._target
        return (
            source.engine.name == target.engine.name
            and self._same(", ".join(source.engine.arguments), ", ".join(target.engine.arguments))
            and self._same(source.order_by, target.order_by)
        )

    @property
    def keeps_keys_together(self) -> bool:
        """Whether rows with one sorting key land on one shard."""
        target = self._target
        if target.shards == 1 or not target.shard_by or target.shard_by.startswith("rand"):
            return True
        in_key = {token.name for token in tokens(target.order_by)}
        return columns_in(target.shard_by, [column.name for column in target.columns]) <= in_key

    @property
    def difference_in_parts(self) -> str:
        """What keeps the source's parts from being valid parts of the target; empty if nothing."""
        source, target = self._source, self._target
        if not (source.engine.has_parts and target.engine.has_parts):
            return "only MergeTree tables have parts"
        if not self._has_same_columns():
            return "the target's columns differ"
        same_index = same_expressions(
            source.primary_key or source.order_by, target.primary_key or target.order_by
        )
        if not (self.aligned and self.merges_alike and same_index):
            return "the target's engine or keys differ"
        if _indexes(source) != _indexes(target):
            return "the target's indexes, projections or constraints differ"
        same_ttl = same_item(Item(Kind.TTL), source.ttl, target.ttl)
        if not same_ttl or _column_storage(source) != _column_storage(target):
            return "the target's TTL or codecs differ"
        if any(source.settings.get(key) != target.settings.get(key) for key in _LAYOUT_SETTINGS):
            return "the target's index granularity differs"
        return "the target has several shards" if target.shards > 1 else ""

    def _has_same_columns(self) -> bool:
        stored = {column.name: column.type for column in self._target.stored_columns}
        return len(stored) == len(self._source.stored_columns) == len(self._copied) and all(
            column.target_name == name
            and column.expression == identifier(name)
            and same_type(column.type, stored[name])
            for name, column in self._copied.items()
        )

    def _used_by(self, sql: str) -> set[str]:
        return columns_in(sql, [column.name for column in self._source.columns])

    def _same(self, on_source: str, on_target: str) -> bool:
        used = self._used_by(on_source)
        return all(map(self._means_the_same, used)) and same_expressions(
            rename_columns(on_source, self._names), on_target
        )

    def _means_the_same(self, name: str) -> bool:
        copied = self._copied.get(name)
        column = copied and self._target.column(copied.target_name)
        if not copied or not column or copied.expression != identifier(name):
            return False
        return pin_time_zone(copied.type, self._source.time_zone) == pin_time_zone(
            column.type, self._target.time_zone
        )


_LAYOUT_SETTINGS = ("index_granularity", "index_granularity_bytes")


def _indexes(table: Table) -> list[str]:
    return sorted(map(canonical, table.elements))


def _column_storage(table: Table) -> set[tuple[str, str, str]]:
    return {(column.name, column.ttl, column.storage) for column in table.stored_columns}
