"""The columns that are copied, and the source's definition as the target should have it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from migration_assets.clickhouse.definition import parse_engine, shard_key
from migration_assets.clickhouse.definition_items import renamed_element
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import (
    columns_in,
    is_self_contained,
    key_items,
    rename_columns,
    unquote,
)
from migration_assets.clickhouse.types import pin_time_zone, same_type
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import UsageError
from migration_assets.model.plan import Conversion, CopiedColumn
from migration_assets.model.table import Column, Table, TableName

_CLAUSES = ("partition_by", "order_by", "primary_key", "ttl", "shard_by")


def copied_columns(
    table: Table, entry: TableSettings, rules: Sequence[Conversion]
) -> tuple[CopiedColumn, ...]:
    _check_entry(table, entry)
    copied = []
    for column in table.stored_columns:
        if entry.copies(column.name):
            expression, kind = identifier(column.name), column.type
            if rule := next((r for r in rules if same_type(r.type, kind) and not r.decode), None):
                kind = rule.wire_type
                expression = f"CAST({rule.encode.replace('$value', expression)}, {literal(kind)})"
            name = entry.rename.get(column.name, column.name)
            copied.append(CopiedColumn(column.name, expression, kind, name))
    if not copied:
        raise UsageError(f"The settings leave {table.name} no column to copy.")
    for name, count in Counter(column.target_name for column in copied).items():
        if count > 1:
            raise UsageError(f"rename gives {table.name} two columns called {name}.")
    return tuple(copied)


def _check_entry(table: Table, entry: TableSettings) -> None:
    names = [column.name for column in table.columns]
    known = {*names, *(name.split(".")[0] for name in names)}
    # With a pattern, a column to leave out or rename need not be in every table.
    optional = (*entry.exclude_columns, *entry.rename) if entry.pattern.exact_name else ()
    for name in (*(entry.columns or ()), *optional):
        if name not in known:
            raise UsageError(f"{table.name} has no column {name}. It has: {', '.join(names)}.")
    typed = {"where": entry.where, "engine": entry.engine or "", **_typed_clauses(table, entry)}
    for key, sql in typed.items():
        if not is_self_contained(sql):
            raise UsageError(f"`{key}` of {entry.name} has a stray bracket, quote or semicolon.")


class Projection:
    """Renames columns throughout a definition, and leaves out what rests on columns not copied."""

    def __init__(
        self,
        source: Table,
        entry: TableSettings,
        columns: Sequence[CopiedColumn],
        time_zone: str,
        added: Sequence[Column] = (),
    ) -> None:
        self._source, self._entry, self._time_zone = source, entry, time_zone
        self._added = tuple(added)
        self._types = {column.source_name: column.type for column in columns}
        self._left_out = {c.name for c in source.columns if not entry.copies(c.name)}
        while orphans := {
            column.name
            for column in source.columns
            if not column.is_stored
            and column.name not in self._left_out
            and self._lacks(column.default)
        }:
            self._left_out |= orphans
        self.notes: list[str] = []

    def columns(self) -> tuple[Column, ...]:
        chosen = (c for c in self._source.columns if c.name not in self._left_out)
        own = (self._column(c) for c in chosen if c.name in self._types or not c.is_stored)
        return (*own, *self._added)

    def definition(self) -> Table:
        """The source's own definition in the target's column names, to compare a target with."""
        source = self._source

        def renamed(sql: str) -> str:
            return rename_columns(sql, self._entry.rename) if self._entry.rename else sql

        return replace(
            source,
            columns=self.columns(),
            engine=replace(source.engine, arguments=tuple(map(renamed, source.engine.arguments))),
            partition_by=renamed(source.partition_by),
            order_by=renamed(source.order_by),
            sample_by=self._optional(source.sample_by),
            ttl=self._optional(source.ttl),
            elements=self._elements(),
            time_zone=self._time_zone,
        )

    def computed_columns(self) -> frozenset[str]:
        """The columns that the file adds or gives another type, by their names on the target."""
        types, names = self._types, self._entry.rename
        retyped = (c.name for c in self._source.columns if types.get(c.name, c.type) != c.type)
        return frozenset([*(names.get(n, n) for n in retyped), *(c.name for c in self._added)])

    def configured_ttl(self) -> str | None:
        """The file's `ttl`: empty for `none`, and None if it sets none."""
        return None if self._entry.ttl is None else _as_clause("ttl", self._entry.ttl)

    def table(self, name: TableName) -> Table:
        source, entry = self._source, self._entry
        engine = replace(source.engine, arguments=()) if entry.engine else source.engine
        engine = replace(
            engine, arguments=tuple(self._required("engine", a) for a in engine.arguments)
        )
        inherited = {clause: getattr(source, clause) for clause in _CLAUSES}
        sample_by = source.sample_by
        if entry.order_by is not None or entry.primary_key is not None:
            # Both must be part of the sorting key, which is no longer the source's.
            inherited["primary_key"] = sample_by = ""
        typed = _typed_clauses(source, entry)
        clauses = {
            clause: _as_clause(clause, typed[clause])
            if clause in typed
            else self._required(clause, inherited[clause])
            for clause in _CLAUSES
        }
        settings = source.settings | {key: _setting(v) for key, v in entry.table_settings.items()}
        if entry.storage_policy:
            settings["storage_policy"] = literal(entry.storage_policy)
        keeps_local_name = source.cluster and name.table == source.name.table
        table = replace(
            source,
            name=name,
            stored_in=TableName(name.database, source.stored_in.table)
            if keeps_local_name
            else name,
            columns=self.columns(),
            engine=parse_engine(entry.engine) if entry.engine else engine,
            sample_by=self._optional(sample_by),
            elements=self._elements(),
            settings=settings,
            time_zone=self._time_zone,
            is_view_storage=False,
            notes=(),
            uuid="",
            **clauses,  # type: ignore[arg-type]
        )
        named = [table.column(unquote(item)) for item in key_items(entry.shard_by or "")]
        if named and all(named):
            table = replace(table, shard_by=shard_key([column for column in named if column]))
        if table.engine.has_parts:
            return replace(table, order_by=table.order_by or table.primary_key or "tuple()")
        if source.engine.has_parts:
            columns = tuple(replace(column, ttl="") for column in table.columns)
            cleared = dict.fromkeys(
                ("partition_by", "order_by", "primary_key", "sample_by", "ttl"), ""
            )
            return replace(table, columns=columns, elements=(), settings={}, **cleared)  # type: ignore[arg-type]
        return table

    def _column(self, column: Column) -> Column:
        kind = self._types.get(column.name, column.type)
        if kind != column.type:
            native = column.native_type or column.type
            column = Column(column.name, kind, comment=column.comment, native_type=native)
        if self._time_zone != self._source.time_zone:
            kind = pin_time_zone(kind, self._source.time_zone)
        default = self._optional(column.default)
        return replace(
            column,
            name=self._entry.rename.get(column.name, column.name),
            type=kind,
            default=default,
            default_kind=column.default_kind if default or not column.default else "",
            ttl=self._optional(column.ttl),
        )

    def _elements(self) -> tuple[str, ...]:
        kept = (element for element in self._source.elements if self._optional(element))
        return tuple(renamed_element(element, self._entry.rename) for element in kept)

    def _lacks(self, sql: str) -> set[str]:
        return columns_in(sql, self._left_out) if self._left_out else set()

    def _optional(self, sql: str) -> str:
        if absent := self._lacks(sql):
            self.notes.append(f"Left out, since {min(absent)} is not copied: {sql}")
            return ""
        return rename_columns(sql, self._entry.rename) if self._entry.rename else sql

    def _required(self, key: str, sql: str) -> str:
        if absent := self._lacks(sql):
            raise UsageError(
                f"{self._source.name} uses {min(absent)} in its {key}, but that column is not "
                f"copied. Copy it, or set `{key}`."
            )
        return self._optional(sql)


def _typed_clauses(source: Table, entry: TableSettings) -> dict[str, str]:
    typed = {clause: getattr(entry, clause) for clause in _CLAUSES}
    if source.has_chosen_partitions:
        del typed["partition_by"]
    elif not isinstance(typed["partition_by"], str | None):
        raise UsageError(f"`partition_by` of {entry.name} must be SQL for this source.")
    return {clause: text for clause, text in typed.items() if text is not None}


def _as_clause(clause: str, text: str) -> str:
    if text.lower() in ("", "none"):
        return ""
    items = key_items(text)
    if clause in ("ttl", "shard_by"):
        return text
    return items[0] if len(items) == 1 else f"({', '.join(items)})" if items else ""


def _setting(value: str) -> str:
    return value if value.isdigit() else literal(value)
