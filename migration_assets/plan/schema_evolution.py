"""Fits the source's columns to a target table that exists, or says why they do not fit."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from migration_assets.clickhouse.definition import column_sql
from migration_assets.clickhouse.definition_items import with_renamed_columns
from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.types import same_type, type_change
from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Field
from migration_assets.model.table import Column, Table
from migration_assets.targets.base import ColumnChanges


def column_changes(
    target: Table,
    fields: Sequence[Field],
    wanted: Sequence[Column],
    written: Callable[[], dict[str, str] | None],
    renames: Callable[[], list[tuple[str, str]]],
    may_stay: Callable[[str], bool],
    may_drop: Callable[[str], bool],
) -> ColumnChanges:
    """Only a change on the source alters the target: a difference from the start is the user's.

    `written` gives the source's types as of the last load, or None if there was none.
    """
    changes = ColumnChanges()
    stored = {column.name: column.type for column in target.stored_columns}
    copied = dict(fields)
    if stored.keys() == copied.keys() and all(same_type(stored[n], t) for n, t in fields):
        return changes
    before, definitions = written(), {column.name: column for column in wanted}
    if before is not None and copied.keys() - stored.keys():
        changes.renamed = _renames(
            renames(), stored.keys() - copied.keys(), copied.keys() - stored.keys()
        )
    old_names = {new: old for old, new in changes.renamed.items()}
    for name, kind in fields:
        old_name = old_names.get(name, name)
        if old_name not in stored:
            if before is None or name in before or target.column(name):
                raise MigrationError(_lacks_column(target, definitions[name]))
            changes.added.append(definitions[name])
            continue
        has_changed = before is not None and before.get(old_name, kind) != kind
        if has_changed and type_change(stored[old_name], kind) == "widens":
            changes.widened[name] = definitions[name].type
        elif type_change(kind, stored[old_name]) == "incompatible":
            raise MigrationError(
                f"Column {name} is {kind} on the source and {stored[old_name]} in {target.name}. "
                "Change the target's type, add a conversion, or exclude the column."
            )
    dropped = (before or {}).keys() & stored.keys() - copied.keys() - changes.renamed.keys()
    changes.dropped = sorted(filter(may_drop, dropped))
    dropped -= set(changes.dropped)
    if in_the_way := [name for name in dropped if not may_stay(name)]:
        name = min(in_the_way)
        raise MigrationError(
            f"Column {name} is no longer copied, so a refresh would blank it in {target.name}. "
            f"If it is not needed, run on the target: ALTER TABLE {identifier(*target.stored_in)} "
            f"DROP COLUMN {identifier(name)}. If it was renamed, rename it there too. Under `sync: "
            "rows`, `ddl` can choose drop_column."
        )
    return changes


def changed(table: Table, changes: ColumnChanges) -> Table:
    """The table as it will be."""
    table = with_renamed_columns(table, changes.renamed)
    columns = [replace(c, type=changes.widened.get(c.name, c.type)) for c in table.columns]
    columns = [column for column in columns if column.name not in changes.dropped]
    return replace(table, columns=(*columns, *changes.added))


def _renames(history: list[tuple[str, str]], gone: set[str], new: set[str]) -> dict[str, str]:
    found = {}
    for original in sorted(gone):
        name = original
        for old, renamed in history:
            name = renamed if name == old else name
        if name in new:
            found[original] = name
    return found


def _lacks_column(target: Table, column: Column) -> str:
    return (
        f"{target.name} stores no column {column.name}. List it in exclude_columns or rename, or "
        f"run on the target: ALTER TABLE {identifier(*target.stored_in)} ADD COLUMN "
        f"{column_sql(column)}"
    )
