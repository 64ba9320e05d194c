"""Definitions and partitions, from a server's metadata alone."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from migration_assets.clickhouse.definition import parse_table
from migration_assets.clickhouse.node import NO_UUID, Node
from migration_assets.clickhouse.quoting import identifier, literal, literals
from migration_assets.model.partition import WHOLE_TABLE, Partition
from migration_assets.model.table import Column, Table, TableName

SCRATCH_PREFIX = "_migration_"

_WIDE_DATES_SINCE = (26, 7)
_ONE_THREAD = {"max_threads": 1}  # More cost more to set up than they save.
_ENGINES_WITHOUT_PARTS = ("Log", "TinyLog", "StripeLog", "Memory", "Join", "EmbeddedRocksDB")

# `newest` rises with every insert, mutation and patch, and no merge changes it.
# Patches sit in a partition of their own.
_PARTITIONS = """
WITH startsWith(partition_id, 'patch-') AS is_patch
SELECT database, table,
    if(is_patch, replaceRegexpOne(partition_id, '^patch-[0-9a-f]+-', ''), partition_id) AS id,
    toValidUTF8(anyIf(partition, NOT is_patch)),
    sumIf(rows, NOT is_patch) AS total_rows,
    sumIf(bytes_on_disk, NOT is_patch),
    countIf(NOT is_patch),
    max(is_patch OR has_lightweight_delete),
    max(is_patch),
    groupUniqArray(toUnixTimestamp(modification_time)),
    minIf(min_block_number, NOT is_patch),
    maxIf(max_block_number, NOT is_patch),
    greatest(maxIf(max_block_number, NOT is_patch), toInt64(max(data_version))) AS newest,
    arraySum(part -> if(part.1 < mutated_to, part.2, 0), versions) AS lagging,
    maxIf(data_version, NOT is_patch AND data_version != min_block_number) AS mutated_to,
    groupArrayIf((data_version, rows), NOT is_patch) AS versions
FROM system.parts
WHERE active AND rows > 0 AND {condition}
GROUP BY database, table, id
HAVING total_rows > 0
"""


@dataclass(frozen=True)
class Entry:
    """A row of system.tables, of any kind."""

    name: TableName
    engine: str
    engine_full: str
    statement: str
    uuid: str
    comment: str
    partition_key: str
    sorting_key: str
    columns: list[Column]
    time_zone: str
    version: tuple[int, ...]

    @property
    def holds_rows(self) -> bool:
        return self.engine.endswith("MergeTree") or self.engine in _ENGINES_WITHOUT_PARTS

    def as_table(self) -> Table:
        table = parse_table(
            self.name,
            self.statement,
            self.engine_full,
            self.columns,
            comment=self.comment,
            uuid=self.uuid,
            time_zone=self.time_zone,
            partition_key=self.partition_key,
            sorting_key=self.sorting_key,
        )
        return replace(table, has_wide_dates=self.version >= _WIDE_DATES_SINCE)


@dataclass(frozen=True)
class NodePartition:
    partition: Partition
    blocks: tuple[int, int] | None
    newest: int = 0
    # Rows that a mutation under way has yet to reach.
    lagging: int = 0

    @property
    def edits(self) -> str:
        """The version without the row count, which merges change in some tables."""
        return f"{self.newest}.{self.lagging}" if self.blocks else self.partition.version


def among(names: Collection[TableName], table_column: str) -> str:
    pairs = ", ".join(f"({literal(database)}, {literal(table)})" for database, table in names)
    # The separate conditions let the server skip other databases and tables unread.
    return (
        f"database IN {literals({name.database for name in names})} "
        f"AND {table_column} IN {literals({name.table for name in names})} "
        f"AND (database, {table_column}) IN [{pairs}]"
    )


def list_names(node: Node, databases: Iterable[str]) -> list[TableName]:
    sql = f"SELECT database, name FROM system.tables WHERE database IN {literals(databases)}"
    return [TableName(*row) for row in node.rows(f"{sql} ORDER BY database, name")]


def read_entries(node: Node, names: Collection[TableName]) -> dict[TableName, Entry]:
    if not names:
        return {}
    tables = node.rows(
        "SELECT database, name, engine, engine_full, create_table_query, toString(uuid), comment, "
        f"partition_key, sorting_key FROM system.tables WHERE {among(names, 'name')}"
    )
    columns = defaultdict(list)
    if tables:
        for database, table, *details in node.rows(
            "SELECT database, table, name, type, default_kind, default_expression, comment "
            f"FROM system.columns WHERE {among(names, 'table')} ORDER BY position"
        ):
            columns[TableName(database, table)].append(Column(*details))
    entries = {}
    for database, table, engine, engine_full, statement, uuid, comment, partition, order in tables:
        name = TableName(database, table)
        uuid_or_name = identifier(*name) if uuid == NO_UUID else uuid
        entries[name] = Entry(
            name,
            engine,
            engine_full,
            statement,
            uuid_or_name,
            comment,
            partition,
            order,
            columns[name],
            node.time_zone,
            node.version,
        )
    return entries


def read_partitions(
    node: Node, tables: Collection[Table], ids: Collection[str] | None = None
) -> dict[TableName, dict[str, NodePartition]]:
    """Non-empty partitions, by the name of the table that stores them."""
    found: dict[TableName, dict[str, NodePartition]] = defaultdict(dict)
    if with_parts := [table.stored_in for table in tables if table.engine.has_parts]:
        condition = among(with_parts, "table")
        if ids is not None:
            condition += f" AND id IN {literals(ids)}"
        for row in node.rows(_PARTITIONS.replace("{condition}", condition), _ONE_THREAD):
            database, table, key, label, rows, size, parts, masked, patches, modified = row[:10]
            first, last, newest, lagging = row[10:14]
            version = f"{first}.{newest}.{lagging}.{rows}"
            partition = Partition(
                key, label, rows, size, version, parts, not masked, bool(patches), tuple(modified)
            )
            found[TableName(database, table)][key] = NodePartition(
                partition, (first, last), newest, lagging
            )
    if without_parts := [table.stored_in for table in tables if not table.engine.has_parts]:
        for database, table, size in node.rows(
            "SELECT database, name, ifNull(total_bytes, 0) FROM system.tables "
            f"WHERE {among(without_parts, 'name')}"
        ):
            # The Log engines know their row count only once they have been read.
            [(rows,)] = node.rows(f"SELECT count() FROM {identifier(database, table)}")
            partition = Partition(
                WHOLE_TABLE, WHOLE_TABLE, rows, size, f"{rows}.{size}", is_versioned=False
            )
            if rows:
                found[TableName(database, table)][WHOLE_TABLE] = NodePartition(partition, None)
    return found
