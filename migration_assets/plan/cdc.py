"""The target of `sync: rows`: its shape, the DDL that it follows, and what it must refuse."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from migration_assets.clickhouse.checksum import row_hash_sql
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import (
    columns_in,
    key_items,
    rename_columns,
    same_expressions,
)
from migration_assets.config.row_sync import Ddl
from migration_assets.config.tables import TableSettings
from migration_assets.migration import Migration
from migration_assets.model.cdc import DIGEST, OWN_COLUMNS, ROW_ID, SIGN, VERSION
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.plan import CopiedColumn, Design, Mode, TablePlan
from migration_assets.model.table import Column, Engine, Table
from migration_assets.targets.base import ColumnChanges

_ENGINE = Engine("ReplacingMergeTree", (VERSION,))
_COLUMNS = (Column(SIGN, "Int8", "DEFAULT", "1"), Column(VERSION, "UInt64"))
# The count keeps the rows in their order. Two that still met would fail the checksum.
_ROW_ID = Column(
    ROW_ID,
    "UInt128",
    "MATERIALIZED",
    "bitShiftLeft(toUInt128(rowNumberInAllBlocks()), 64) + rand64()",
)
_KEYS = ("partition_by", "order_by", "primary_key", "sample_by", "shard_by")


def with_hash(
    entry: TableSettings, source: Table, columns: Sequence[CopiedColumn], scheme: Callable[[], str]
) -> TableSettings:
    """Only a stored digest can tell what a superseded row was before its transforms."""
    if not source.syncs_rows:
        return entry
    for name in OWN_COLUMNS & {*(c.target_name for c in columns), *entry.add_columns}:
        raise UsageError(f"`sync: rows` needs the column name {name}. Rename {source.name}'s.")
    if not (entry.transforms_rows and source.row_key):
        return entry
    added = entry.add_columns | {DIGEST: hash_column_sql(scheme(), columns)}
    return entry.model_copy(update={"add_columns": added})


def hash_column_sql(scheme: str, columns: Sequence[CopiedColumn]) -> str:
    values = {c.target_name: (identifier(c.target_name), c.type, c.type) for c in columns}
    return row_hash_sql(scheme, values)


def versioned(table: Table, entry: TableSettings) -> Table:
    """The sorting key tells rows apart, and partitions too, so that FINAL never mixes those."""
    if not table.syncs_rows:
        return table
    columns = (*table.columns, *_COLUMNS, *[_ROW_ID] * (not table.row_key))
    key = [entry.rename.get(name, name) for name in table.row_key] or [ROW_ID]
    items = [*key_items(table.order_by), *map(identifier, key)]
    items = [item for n, item in enumerate(items) if not _is_among(item, items[:n])]
    if not _tells_partitions_apart(table, items):
        items.append(table.partition_by)
    return replace(table, columns=columns, engine=_ENGINE, order_by=f"({', '.join(items)})")


def unwanted_columns(
    migration: Migration, source: Table, entry: TableSettings, existing: Table | None
) -> set[str]:
    """New columns, if the table does not follow ADD COLUMN."""
    if Ddl.ADD_COLUMN in entry.ddl or not existing:
        return set()
    known = {new for _, new in migration.source.renamed_columns(source)} | set(source.row_key)
    names = (column.name for column in source.columns if column.name not in known)
    return {name for name in names if not existing.column(entry.rename.get(name, name))}


def may_drop(source: Table, entry: TableSettings, name: str) -> bool:
    """For a target column that is no longer written."""
    is_gone = all(entry.rename.get(c.name, c.name) != name for c in source.columns)
    return is_gone and (Ddl.DROP_COLUMN in entry.ddl or (entry.syncs_rows and name == DIGEST))


def follow_ddl(
    changes: ColumnChanges,
    entry: TableSettings,
    existing: Table,
    wanted: Sequence[Column],
    comment: str,
) -> None:
    """Adds the changes to comments, and takes out those that the entry does not choose."""
    if Ddl.MODIFY_COLUMN not in entry.ddl:
        changes.widened.clear()
    if entry.syncs_rows and Ddl.COMMENT in entry.ddl:
        changes.comment = comment if comment != existing.comment else None
        for column in wanted:
            old = existing.column(column.name)
            if old and column.native_type and old.comment != column.comment:
                changes.comments[column.name] = column.comment


def with_new_keys(design: Design, source: Table, existing: Table, changes: ColumnChanges) -> Design:
    """ClickHouse cannot rename or widen a key's column, so that takes a new table."""
    names = {changes.renamed.get(c.name, c.name): c.name for c in existing.stored_columns}
    altered = {*changes.renamed, *(names[name] for name in changes.widened)}
    used = columns_in(", ".join(getattr(existing, key) for key in _KEYS), altered)
    if not (source.syncs_rows and used):
        return design
    keys: dict[str, Any] = {k: rename_columns(getattr(existing, k), changes.renamed) for k in _KEYS}
    table = replace(
        design.table,
        elements=tuple(rename_columns(text, changes.renamed) for text in existing.elements),
        settings=source.settings | existing.settings,
        **keys,
    )
    note = f"Column {min(used)} is in a key, so the table is made anew in place of its ALTER."
    origins = tuple(pair for pair in names.items() if table.column(pair[0]))
    return replace(design, table=table, notes=(*design.notes, note), origins=origins)


def finished(
    migration: Migration, plans: Sequence[TablePlan], entries: Sequence[TableSettings]
) -> list[TablePlan]:
    """For the plans of one target table."""
    if not any(entry.syncs_rows for entry in entries):
        return list(plans)
    plan, entry = plans[0], entries[0]
    for obstacle, applies in _obstacles(plan, entry).items():
        if applies:
            raise UsageError(f"{plan.name}: `sync: rows` {obstacle}.")
    _check_target(plan)
    view = migration.target.change_applier().view_statements(plan.target)
    return [replace(plan, statements=(*plan.statements, *view))]


def _obstacles(plan: TablePlan, entry: TableSettings) -> dict[str, object]:
    names = [column.name for column in plan.target.columns]
    keys = {*plan.row_key, *columns_in(plan.target.partition_by, names)}
    return {
        "needs a target table of its own. Give each table another name with `to`": plan.shared,
        "cannot go with `mode: append`": plan.mode is Mode.APPEND,
        "chooses the engine itself. Remove `engine`": entry.engine,
        "cannot account for a TTL that the file lacks. Remove the target's TTL, or set `ttl`": (
            plan.target.has_ttl and (entry.ttl or "none").lower() == "none"
        ),
        "writes every row, by its key. Remove unique_key and on_failed_batch": (
            entry.unique_key or (plan.transforms and plan.transforms.rejects)
        ),
        "finds rows by their key and partition. Transform other columns only": (
            plan.row_key and keys & entry.transform.keys()
        ),
        "cannot check sum_columns if changes are skipped": (
            entry.sum_columns and entry.skipped_changes
        ),
    }


def _check_target(plan: TablePlan) -> None:
    table, items = plan.target, key_items(plan.target.order_by)
    sign, version = table.column(SIGN), table.column(VERSION)
    key = plan.row_key or (ROW_ID,)
    needs = {
        f"the engine {_ENGINE}": str(table.engine) == str(_ENGINE),
        f"the columns {SIGN} Int8 DEFAULT 1 and {VERSION} UInt64": (
            sign and version and (sign.type, sign.default, version.type) == ("Int8", "1", "UInt64")
        ),
        f"{', '.join(key)} in ORDER BY": all(_is_among(identifier(name), items) for name in key),
        f"PARTITION BY {plan.source.partition_by or 'tuple()'}": plan.aligned or plan.origins,
        "its partition key in ORDER BY": _tells_partitions_apart(table, items),
    }
    if missing := [need for need, is_met in needs.items() if not is_met]:
        raise MigrationError(
            f"For `sync: rows`, {table.name} needs {missing[0]}. Drop or rename it on the target, "
            "or choose another name with `to`, and the next run creates one that fits."
        )


def _tells_partitions_apart(table: Table, items: Sequence[str]) -> bool:
    used = columns_in(table.partition_by, [column.name for column in table.columns])
    return _is_among(table.partition_by, items) or all(
        _is_among(identifier(name), items) for name in used
    )


def _is_among(item: str, items: Sequence[str]) -> bool:
    return any(same_expressions(item, other) for other in items)
