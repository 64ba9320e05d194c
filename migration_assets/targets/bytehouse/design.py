"""Designs a table for the tenant: what each of ClickHouse's engines, keys and TTLs becomes."""

import re
from dataclasses import dataclass, replace

from migration_assets.clickhouse.definition import ttl_rules
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.sql.text import (
    columns_in,
    first_brackets,
    key_items,
    same_expressions,
    split_list,
    unquote,
)
from migration_assets.clickhouse.types import parse_type
from migration_assets.clickhouse.types.parser import INTEGER_BITS, non_null, to_count, underlying
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import MigrationError
from migration_assets.model.plan import Design
from migration_assets.model.table import Column, Engine, Table
from migration_assets.targets.base import ColumnChanges
from migration_assets.targets.bytehouse.column_types import (
    declared,
    in_dialect,
    refuse_types_not_held,
)
from migration_assets.targets.bytehouse.definition import (
    ENGINE,
    LACKS,
    PLAIN,
    create_sql,
    unique_key,
    with_unique_key,
)
from migration_assets.targets.bytehouse.tenant import UnusableError, type_of
from migration_assets.targets.clickhouse_family.ddl import alter_statements

_VERSION_TYPES = {
    *(name for name, bits in INTEGER_BITS.items() if bits <= 64),
    *("Date", "DateTime", "DateTime64"),
}
_KEY_TYPES = {*_VERSION_TYPES, "String", "Date32"}
_MOST_KEY_DIGITS = 18
_MOST_KEY_FIELDS = 5
_KEPT_SETTINGS = ("index_granularity", "allow_nullable_key")
_CODECS = {"CODEC", "NONE", "LZ4", "LZ4HC", "ZSTD", "Delta", "DoubleDelta", "Gorilla", "T64"}
_TTL = re.compile(r"(.+?)\s*\+\s*(toInterval\w+\(\d+\)|INTERVAL \d+ \w+)", re.IGNORECASE)
# How long a partition keyed by each function lasts.
_PERIODS = {
    "toStartOfHour": "toIntervalHour(1)",
    "toDate": "toIntervalDay(1)",
    "toStartOfDay": "toIntervalDay(1)",
    "toMonday": "toIntervalWeek(1)",
    "toStartOfWeek": "toIntervalWeek(1)",
    "toStartOfMonth": "toIntervalMonth(1)",
    "toStartOfQuarter": "toIntervalQuarter(1)",
    "toStartOfYear": "toIntervalYear(1)",
}


@dataclass(frozen=True)
class _Counterpart:
    """What one of ClickHouse's engines becomes."""

    is_unique: bool = False
    # Positions among the engine's arguments.
    version: int | None = None
    marker: int | None = None
    # The marker's value in a row that deletes.
    deleting: int = 0
    # What is lost in a table with no unique key.
    difference: str = ""


_KEEPS_ALL = "Rows inserted later with an existing key are kept beside the old ones."
_COUNTERPARTS = {
    "ReplacingMergeTree": _Counterpart(True, 0, 1, 1, _KEEPS_ALL),
    "CollapsingMergeTree": _Counterpart(True, None, 0, -1, _KEEPS_ALL),
    "VersionedCollapsingMergeTree": _Counterpart(True, 1, 0, -1, _KEEPS_ALL),
    "SummingMergeTree": _Counterpart(
        difference="ByteHouse does not sum rows as it merges: query with sum() and GROUP BY."
    ),
    "AggregatingMergeTree": _Counterpart(
        difference="ByteHouse does not aggregate rows as it merges: query with GROUP BY, or "
        "define a materialized view."
    ),
    "CoalescingMergeTree": _Counterpart(
        difference="ByteHouse does not coalesce rows as it merges: query with GROUP BY."
    ),
    "GraphiteMergeTree": _Counterpart(difference="ByteHouse does not roll old rows up."),
    "Join": _Counterpart(difference="It is an ordinary table here: joinGet() cannot read it."),
    "EmbeddedRocksDB": _Counterpart(difference=_KEEPS_ALL),
}


def _counterpart(engine: Engine) -> _Counterpart:
    if engine.name == ENGINE and engine.arguments:
        return _Counterpart(is_unique=True, version=0)
    return _COUNTERPARTS.get(engine.name, _Counterpart())


def _argument(engine: Engine, position: int | None) -> str:
    return "" if position is None else "".join(engine.arguments[position : position + 1])


def replaced_marker(source: Table, entry: TableSettings, existing: Table | None) -> set[str]:
    """Names the sign or is_deleted column, if a unique table's `_delete_flag_` does its job."""
    name = unquote(_argument(source.engine, _counterpart(source.engine).marker))
    if not name:
        return set()
    if existing:
        is_stored = existing.column(entry.rename.get(name, name))
        return {name} if unique_key(existing) and not is_stored else set()
    clauses = (source.partition_by, source.order_by, source.ttl)
    overrides = (entry.partition_by, entry.order_by, entry.primary_key, entry.ttl)
    uses = [*clauses, *map(str, overrides), *(column.default for column in source.columns)]
    return set() if entry.engine or columns_in(", ".join(uses), [name]) else {name}


def differences(source: Table, target: Table) -> list[str]:
    """Says how the table behaves otherwise on ByteHouse."""
    becomes, notes = _counterpart(source.engine), []
    if key := unique_key(target):
        notes.append(f"An INSERT replaces the row of its partition that has the same {key}.")
        if marker := _argument(source.engine, becomes.marker):
            notes.append(
                f"To delete a row, insert it with _delete_flag_ = 1, not {marker} = "
                f"{becomes.deleting}. Rows that the source has deleted are not copied."
            )
    elif becomes.difference:
        notes.append(becomes.difference)
    if any(rule.removes_rows for rule in ttl_rules(source.ttl)) or target.ttl:
        effect = f"A partition goes whole, at {target.ttl}" if target.ttl else "No row expires here"
        notes.append(f"ByteHouse has no TTL for single rows. {effect}.")
    if blanked := [column.name for column in source.columns if column.ttl]:
        notes.append(f"ByteHouse has no TTL for columns, so {', '.join(blanked)} never expires.")
    has_times = any("DateTime" in column.type for column in target.columns)
    if has_times and source.time_zone != target.time_zone:
        notes.append(
            f"The tenant's time zone is {target.time_zone} and the source's is {source.time_zone}. "
            "Every instant is kept, but today() and columns that name no zone follow the tenant's."
        )
    return notes


class Designer:
    """The DDL for one table."""

    def __init__(self, tenant: Node, wanted: Table) -> None:
        self._tenant, self._wanted = tenant, wanted
        self._notes: list[str] = []

    def design(self, entry: TableSettings) -> Design:
        """Returns the table to create, its DDL, and notes on what was left out."""
        wanted = self._wanted
        refuse_types_not_held(wanted.name, ((c.name, c.type) for c in wanted.stored_columns))
        keys = {
            clause: self._key(clause, getattr(wanted, clause))
            for clause in ("partition_by", "primary_key", "order_by")
        }
        kept = {*_KEPT_SETTINGS, *entry.table_settings}
        self._left_out("ClickHouse's table settings", sorted(wanted.settings.keys() - kept))
        self._left_out("Indexes, projections and constraints", [*wanted.elements])
        table = Table(
            name=wanted.name,
            stored_in=wanted.name,
            columns=tuple(filter(None, map(self._column, wanted.columns))),
            engine=PLAIN,
            partition_by=keys["partition_by"],
            primary_key=keys["primary_key"],
            order_by=keys["order_by"] or "tuple()",
            sample_by=wanted.sample_by,
            ttl=self._partition_ttl(is_chosen=entry.ttl is not None),
            settings={name: value for name, value in wanted.settings.items() if name in kept},
            comment=wanted.comment,
            time_zone=wanted.time_zone,
            has_wide_dates=False,
            lacks=LACKS,
        )
        if _counterpart(wanted.engine).is_unique:
            table = with_unique_key(table, self._unique_key(table.order_by), self._version())
        database = f"CREATE DATABASE IF NOT EXISTS {identifier(table.name.database)}"
        return Design(table, (database, create_sql(table)), tuple(self._notes))

    def alter(self, changes: ColumnChanges) -> tuple[str, ...]:
        """Returns the DDL for these changes. Here `wanted` is the table as it exists."""
        added = [column for column in changes.added if column.is_stored]
        types = [*((column.name, column.type) for column in added), *changes.widened.items()]
        refuse_types_not_held(self._wanted.name, types)
        widened = {
            name: in_dialect(declared(Column(name, kind))).type
            for name, kind in changes.widened.items()
        }
        columns = [in_dialect(column) for column in map(self._column, added) if column]
        own = ColumnChanges(changes.renamed, columns, widened, items=changes.items)
        return alter_statements(self._wanted, own)

    def _left_out(self, what: str, items: list[str]) -> None:
        if items:
            self._notes.append(f"{what} are left out: {', '.join(items)}.")

    def _type_of(self, expression: str) -> str:
        columns = [c for c in self._wanted.columns if c.default_kind != "EPHEMERAL"]
        return type_of(self._tenant, expression, columns)

    def _column(self, column: Column) -> Column | None:
        if column.default_kind == "EPHEMERAL":
            self._notes.append(f"ByteHouse has no EPHEMERAL columns: {column.name} is left out.")
            return None
        is_known = set(re.findall(r"[A-Za-z]\w*", column.storage)) <= _CODECS
        column = replace(column, ttl="", settings="", storage=column.storage if is_known else "")
        try:
            if column.default:
                self._type_of(column.default)
        except UnusableError:
            self._notes.append(
                f"Left out, since ByteHouse cannot compute it: {column.name} "
                f"{column.default_kind} {column.default}"
            )
            if not column.is_stored:
                return None
            column = replace(column, default_kind="", default="")
        return declared(column)

    def _key(self, clause: str, key: str) -> str:
        items = [item.removesuffix(" DESC") for item in key_items(key)]
        for item in items:
            try:
                self._type_of(item)
            except UnusableError as error:
                raise MigrationError(
                    f"ByteHouse cannot compute {item}, in the {clause} of {self._wanted.name}. "
                    f"Set `{clause}`. {error}"
                ) from None
        return _as_key(items)

    def _unique_key(self, order_by: str) -> str:
        items = key_items(order_by)
        if not items:
            raise MigrationError(
                f"{self._wanted.name} has no sorting key to make a unique key of. Set `order_by`, "
                "or `engine: MergeTree` for a table without one."
            )
        types = [underlying(parse_type(self._type_of(item))) for item in items]
        # Text of a time would repeat in the hour when clocks go back.
        exact = [_as_count(item, str(kind)) for item, kind in zip(items, types, strict=True)]
        if len(items) > _MOST_KEY_FIELDS:
            return f"hex(sipHash128(toString(tuple({', '.join(exact)}))))"
        # Unlike a 64-bit hash, the text of a value tells all values apart, NULL included.
        return _as_key(
            [
                item
                if kind.name in _KEY_TYPES
                or (kind.name == "Decimal" and int(kind.parameters[0]) <= _MOST_KEY_DIGITS)
                else f"toString(tuple({count}))"
                for item, kind, count in zip(items, types, exact, strict=True)
            ]
        )

    def _version(self) -> list[str]:
        engine = self._wanted.engine
        version = _argument(engine, _counterpart(engine).version)
        if version and parse_type(kind := self._type_of(version)).name not in _VERSION_TYPES:
            self._notes.append(
                f"A version cannot be {kind}, so the latest insert wins whatever its {version}."
            )
            return []
        return [version] if version else []

    def _partition_ttl(self, *, is_chosen: bool) -> str:
        """Returns the moment when a partition's last row is due, if its key tells."""
        table = self._wanted
        rules = [rule for rule in ttl_rules(table.ttl) if rule.removes_rows]
        for rule in rules:
            if rule.text.removesuffix(" DELETE") != rule.expires_at:
                continue
            match = _TTL.fullmatch(rule.expires_at)
            start, delay = (match[1], f" + {match[2]}") if match else (rule.expires_at, "")
            for item in key_items(table.partition_by):
                function, inside, after = first_brackets(item)
                if same_expressions(item, start):
                    return rule.expires_at
                is_period = function in _PERIODS and not after and len(split_list(inside)) == 1
                if is_period and same_expressions(inside, start):
                    return f"{item} + {_PERIODS[function]}{delay}"
        if rules and is_chosen:
            raise MigrationError(
                f"`ttl` of {table.name} must be a date or time in its partition key, plus an "
                "interval: ByteHouse expires whole partitions."
            )
        return ""


def _as_count(item: str, data_type: str) -> str:
    time = non_null(parse_type(data_type))
    return to_count(item, time) if time.name in ("DateTime", "DateTime64") else item


def _as_key(items: list[str]) -> str:
    return f"({', '.join(items)})" if len(items) > 1 else "".join(items)
