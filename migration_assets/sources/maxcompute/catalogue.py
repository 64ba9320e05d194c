"""MaxCompute's tables in ClickHouse's terms."""

from dataclasses import dataclass
from typing import Any

from migration_assets.clickhouse.quoting import identifier
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import MigrationError
from migration_assets.model.table import Column, Engine, Table, TableName
from migration_assets.sources.maxcompute import types

FLAG_SUFFIX = "_is_null"

_ONLY_BY_SQL = {"VIRTUAL_VIEW": "view", "EXTERNAL_TABLE": "external table"}


@dataclass(frozen=True)
class Layout:
    """One table as it was described."""

    table: Table
    entry: TableSettings
    # MaxCompute's types, by name, in the table's order.
    columns: dict[str, Any]
    levels: dict[str, Any]
    # The column that each flag of `null_collections: flag` speaks of.
    flags: dict[str, str]
    # What it is, if Tunnel cannot download it and no modification time follows its rows.
    virtual_kind: str
    time_zone: str
    # pyodps's object
    remote: Any

    @property
    def name(self) -> TableName:
        return self.table.name

    @property
    def is_read_by_sql(self) -> bool:
        entry = self.entry
        return bool(self.virtual_kind or entry.where or entry.read_by_sql or entry.wide_timestamps)

    def is_number(self, level: str) -> bool:
        return types.family(self.levels[level]) in types.INTEGERS

    def type_of(self, column: str) -> str:
        return next(c.type for c in self.table.columns if c.name == column)


def virtual_kind(remote: Any) -> str:
    return (
        "view"
        if remote.is_virtual_view
        else _ONLY_BY_SQL.get(getattr(remote.type, "value", ""), "")
    )


def describe(name: TableName, remote: Any, entry: TableSettings, zone: str) -> Layout:
    schema = remote.table_schema
    columns = [_column(column, entry, zone) for column in schema.simple_columns]
    levels = [_column(level, entry, zone, is_level=True) for level in schema.partitions or ()]
    flags = {
        column.name + FLAG_SUFFIX: column.name
        for column in schema.simple_columns
        if entry.null_collections == "flag" and types.is_collection(column.type)
        if entry.copies(column.name)
    }
    added = [
        *(Column(flag, "Bool") for flag in flags),
        *(Column(key, constant.type) for key, constant in entry.constants.items()),
    ]
    every = (*columns, *levels, *added)
    for column in added:
        if sum(other.name == column.name for other in every) > 1:
            raise MigrationError(
                f"`constants` or `null_collections: flag` adds a second column {column.name}. "
                "Choose another name or policy."
            )
    if unlisted := [column.name for column in added if not entry.copies(column.name)]:
        raise MigrationError(
            f"The settings add {unlisted[0]} and leave it out. List it in `columns`."
        )
    key = ", ".join(identifier(level.name) for level in levels)
    table = Table(
        name,
        every,
        Engine("MergeTree"),
        stored_in=name,
        partition_by=f"({key})" if len(levels) > 1 else key,
        # Nearly every column in MaxCompute may be NULL.
        settings={"allow_nullable_key": "1"}
        if entry.order_by or entry.primary_key or entry.partition_by
        else {},
        comment=remote.comment or "",
    )
    return Layout(
        table,
        entry,
        {column.name: column.type for column in schema.simple_columns},
        {level.name: level.type for level in schema.partitions or ()},
        flags,
        virtual_kind(remote),
        zone,
        remote,
    )


def notes(layout: Layout) -> tuple[str, ...]:
    entry, found = layout.entry, []
    copied = {name: kind for name, kind in layout.columns.items() if entry.copies(name)}
    if layout.is_read_by_sql:
        found.append("Each partition is read by a SQL job, which MaxCompute bills.")
    if entry.compare_by_sql:
        found.append("Each partition is compared by a SQL job, which MaxCompute bills.")
    if layout.virtual_kind:
        found.append(f"The sensor cannot see changes to this {layout.virtual_kind}; `run` can.")
    if slow := [name for name, kind in copied.items() if types.needs_records(kind)]:
        found.append(f"Read row by row, which is slower: {', '.join(slow)}.")
    collections = [name for name, kind in copied.items() if types.is_collection(kind)]
    if collections and entry.null_collections == "stop":
        found.append(
            f"A NULL array, map or struct in {', '.join(collections)} would stop its partition. "
            "See null_collections."
        )
    return tuple(found)


def _column(column: Any, entry: TableSettings, zone: str, *, is_level: bool = False) -> Column:
    native = (
        str(column.type.name).upper() if not types.is_collection(column.type) else column.type.name
    )
    if types.is_supported(column.type):
        nullable = column.nullable is not False and not is_level
        digits = 6 if entry.wide_timestamps else 9
        kind = types.clickhouse_type(column.type, zone, nullable=nullable, digits=digits)
    elif entry.copies(column.name):
        raise MigrationError(
            f"Column {column.name} is {native}, which cannot be read exactly. Leave it out with "
            "exclude_columns, or name a view that casts it."
        )
    else:
        kind = "String"
    return Column(column.name, kind, comment=column.comment or "", native_type=native)
