"""The target of `sync: rows`: its shape, the DDL that it follows, and what it must refuse."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from migration_assets.clickhouse.checksum import digest_sql
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import columns_in, key_items, same_expressions
from migration_assets.config.row_sync import Ddl
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.plan import CopiedColumn, Mode, TablePlan
from migration_assets.model.row_sync import DIGEST, SIGN, VERSION
from migration_assets.model.table import Column, Engine, Table
from migration_assets.targets.base import ColumnChanges
from migration_assets.transfer.migration import Migration

_ENGINE = Engine("ReplacingMergeTree", (VERSION,))
_COLUMNS = (
    Column(SIGN, "Int8", "DEFAULT", "1"),
    Column(VERSION, "UInt64", "DEFAULT", "toUnixTimestamp64Micro(now64(6))"),
)


def with_digest(
    entry: TableSettings, source: Table, columns: Sequence[CopiedColumn], scheme: Callable[[], str]
) -> TableSettings:
    """Only a stored digest can tell what a superseded row was before its transforms."""
    if not source.row_key:
        return entry
    for name in {SIGN, VERSION, DIGEST} & {*(c.target_name for c in columns), *entry.add_columns}:
        raise UsageError(f"`sync: rows` needs the column name {name}. Rename {source.name}'s.")
    if not entry.shapes_rows:
        return entry
    values = {c.target_name: (identifier(c.target_name), c.type, c.type) for c in columns}
    added = entry.add_columns | {DIGEST: digest_sql(scheme(), values)}
    return entry.model_copy(update={"add_columns": added})


def versioned(table: Table, entry: TableSettings) -> Table:
    """The sorting key tells rows apart, and partitions too, so that FINAL never mixes those."""
    if not table.row_key:
        return table
    items = key_items(table.order_by)
    items += [identifier(entry.rename.get(name, name)) for name in table.row_key]
    items = [item for n, item in enumerate(items) if not _is_among(item, items[:n])]
    if not _tells_partitions_apart(table, items):
        items.append(table.partition_by)
    order_by = f"({', '.join(items)})"
    return replace(table, columns=(*table.columns, *_COLUMNS), engine=_ENGINE, order_by=order_by)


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
    if plan.row_key:
        _check_target(plan)
    elif plan.target.engine.merges_rows:
        raise MigrationError(
            f"{plan.name} has no key that is copied, so {plan.target.name} must be a MergeTree. "
            "Drop it on the target, and the next run creates one."
        )
    view = migration.target.patcher().view_statements(plan.target, is_versioned=bool(plan.row_key))
    return [replace(plan, statements=(*plan.statements, *view))]


def _obstacles(plan: TablePlan, entry: TableSettings) -> dict[str, object]:
    names = [column.name for column in plan.target.columns]
    keys = {*plan.row_key, *columns_in(plan.target.partition_by, names)}
    return {
        "needs a target table of its own. Give each table another name with `to`": plan.shared,
        "cannot go with `mode: append`": plan.mode is Mode.APPEND,
        "chooses the engine itself. Remove `engine`": entry.engine,
        "cannot account for rows that expire. Remove the target's TTL": plan.target.has_ttl,
        "writes every row, by its key. Remove unique_key and on_failed_batch": (
            entry.unique_key or (plan.shaping and plan.shaping.rejects)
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
    needs = {
        f"the engine {_ENGINE}": str(table.engine) == str(_ENGINE),
        f"the columns {SIGN} Int8 DEFAULT 1 and {VERSION} UInt64": (
            sign and version and (sign.type, sign.default, version.type) == ("Int8", "1", "UInt64")
        ),
        f"{', '.join(plan.row_key)} in ORDER BY": all(
            _is_among(identifier(name), items) for name in plan.row_key
        ),
        f"PARTITION BY {plan.source.partition_by or 'tuple()'}": plan.aligned,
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
