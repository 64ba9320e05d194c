"""Definitions and partitions, from the `cnch_*` system tables and from part names."""

import time
from collections import defaultdict
from collections.abc import Collection

from migration_assets.clickhouse.node import Node, Row
from migration_assets.clickhouse.sql.quoting import identifier, literal, literals
from migration_assets.clickhouse.system_tables import SCRATCH_PREFIX
from migration_assets.model.errors import MigrationError
from migration_assets.model.partition import (
    PartitionState,
    ShardPartition,
    States,
)
from migration_assets.model.table import Column, Table, TableName
from migration_assets.targets.bytehouse.definition import comment_of, parse_table

# The catalogue looks up to this many tables by name. Beyond that, it reads every table.
_NAMES_A_QUERY = 10
_RECOUNT_SECONDS = 600

# By table UUID: its totals when it was last counted, when that was, and what was found.
_counted: dict[str, tuple[list[Row], float, States]] = {}


def read_tables(tenant: Node, names: Collection[TableName]) -> dict[TableName, Table | str]:
    """Returns each of these tables that exists, or the reason why it cannot be loaded."""
    listed = _by_name(tenant, "cnch_tables", "name", "definition, toString(uuid)", names)
    details = "name, type, default_kind, default_expression, comment"
    columns = _by_name(tenant, "cnch_columns", "table", details, listed)
    return {
        name: parse_table(
            name, statement, [Column(*row) for row in columns[name]], uuid, tenant.time_zone
        )
        for name, [(statement, uuid)] in listed.items()
    }


def read_scratch_tables(tenant: Node, databases: Collection[str]) -> list[Row]:
    """Lists each scratch table's database, name and comment, with the clock in microseconds."""
    return [
        (database, name, comment_of(statement), now)
        for database in sorted(databases)
        for name, statement, now in tenant.rows(
            "SELECT name, definition, toUnixTimestamp64Micro(now64(6)) FROM system.cnch_tables "
            f"WHERE database = {literal(database)} AND startsWith(name, {literal(SCRATCH_PREFIX)})"
        )
    ]


def count_partitions(tenant: Node, name: TableName, ids: Collection[str] | None = None) -> States:
    """Lists a table's non-empty partitions by counting its rows.

    The system tables lag, and still count a unique table's deleted rows.
    A part is named partition_first_last_level_edit. An insert takes a new highest number, while
    merges and edits keep the first and last.
    """
    if ids is not None and not ids:
        return {}
    chosen = "" if ids is None else f" WHERE _partition_id IN {literals(ids)}"
    parts = defaultdict(list)
    for key, part, rows in tenant.rows(
        f"SELECT _partition_id, _part, count() FROM {identifier(*name)}{chosen} "
        "GROUP BY _partition_id, _part"
    ):
        numbers = part.removeprefix(f"{key}_").split("_")
        if len(numbers) < 3 or not all(map(str.isdigit, numbers)):
            raise MigrationError(f"The {tenant} names a part {part!r}, in a form that is unknown.")
        parts[key].append((rows, int(numbers[0]), int(numbers[1]), int([*numbers, "0"][3])))
    return {ShardPartition(key, 0): _state(found) for key, found in parts.items()}


def watch_partitions(tenant: Node, tables: Collection[Table]) -> dict[TableName, States]:
    """Lists partitions for polling, and skips the count of a table whose totals have not moved."""
    details = "partition_id, total_rows_count, total_parts_size, last_update_time"
    listed = _by_name(tenant, "cnch_parts_info", "table", details, [t.name for t in tables])
    found = {}
    for table in tables:
        totals, now = sorted(map(tuple, listed[table.name])), time.monotonic()
        last = _counted.get(table.uuid)
        if not last or last[0] != totals or now - last[1] > _RECOUNT_SECONDS:
            last = _counted[table.uuid] = ([*totals], now, count_partitions(tenant, table.name))
        found[table.name] = dict(last[2])
    return found


def _state(parts: list[tuple[int, int, int, int]]) -> PartitionState:
    counts, firsts, lasts, edits = zip(*parts, strict=True)
    rows, blocks = sum(counts), (min(firsts), max(lasts))
    is_mutated = any(edit > last for edit, last in zip(edits, lasts, strict=True))
    return PartitionState(rows, f"{blocks[0]}.{blocks[1]}.{max(edits)}.{rows}", blocks, is_mutated)


def _by_name(
    tenant: Node, system_table: str, name_column: str, details: str, names: Collection[TableName]
) -> dict[TableName, list[Row]]:
    found: dict[TableName, list[Row]] = defaultdict(list)
    conditions = [
        f"(database = {literal(database)} AND {name_column} = {literal(table)})"
        for database, table in names
    ]
    for start in range(0, len(conditions), _NAMES_A_QUERY):
        for database, table, *row in tenant.rows(
            f"SELECT database, {name_column}, {details} FROM system.{system_table} "
            f"WHERE {' OR '.join(conditions[start : start + _NAMES_A_QUERY])}"
        ):
            found[TableName(database, table)].append(row)
    return found
