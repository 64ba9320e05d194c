"""Decides how a table is copied: its columns, its key and its partitions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Generic, Literal

from migration_assets.clickhouse.definition import shard_key
from migration_assets.clickhouse.sql.quoting import identifier
from migration_assets.clickhouse.sql.text import columns_in
from migration_assets.config.tables import PartitionBy, Period, TableSettings
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.hashing import short_hash
from migration_assets.model.table import Engine, Table, TableName
from migration_assets.sources.sql.database import (
    AnyTable,
    ColumnT_co,
    Form,
    Server,
    SqlColumn,
    SqlTable,
    Trait,
)
from migration_assets.sources.sql.partitioning import (
    ByHash,
    ByPeriod,
    ByRange,
    Partitioning,
    Whole,
    list_partitions,
)
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.keys import folder

PARTITION_ROWS = 500_000

# Alibaba DTS's widths.
_BIGINT_WIDTH, _INT_WIDTH = 2**54, 2**22
_MAX_PARTITIONS, _MANY_PARTITIONS, _FEW_ROWS = 10_000, 1_000, 1_000
_MOST_HASHES = 256


@dataclass(frozen=True)
class Layout(ABC, Generic[ColumnT_co]):
    """A source table with its settings and its partitioning."""

    table: SqlTable[ColumnT_co]
    entry: TableSettings
    partitioning: Partitioning

    @property
    @abstractmethod
    def unstable_part(self) -> str:
        """What may give other rows or values though the table has not changed, if anything."""

    @property
    @abstractmethod
    def basis(self) -> str:
        """A hash of all that its entry in the change index depends on. A new one starts over."""

    @property
    def name(self) -> TableName:
        return self.table.name

    @property
    def is_indexed(self) -> bool:
        return self.partitioning.is_indexed(self.table)

    @cached_property
    def copied(self) -> tuple[ColumnT_co, ...]:
        return tuple(column for column in self.table.columns if self.entry.copies(column.name))

    @cached_property
    def row_key(self) -> tuple[ColumnT_co, ...]:
        """The key of a table under `sync: rows`. Empty unless all of it is copied."""
        key = tuple(
            column for name in self.table.key for column in self.copied if column.name == name
        )
        return key if self.entry.syncs_rows and len(key) == len(self.table.key) else ()

    @cached_property
    def locator(self) -> tuple[ColumnT_co, ...]:
        """As much of the key as the log can give. A part of it only finds more rows."""
        # A TTL may remove a row's newest version before a merge has removed the older ones.
        key = () if self.expires_rows else self.row_key
        return tuple(takewhile(lambda column: Trait.LOCATES_ROWS in column.traits, key))

    @property
    def expires_rows(self) -> bool:
        return (self.entry.ttl or "none").lower() != "none"

    def describe(self, notes: tuple[str, ...]) -> Table:
        """Returns the table in ClickHouse's terms."""
        table = self.table
        columns = [column for column in table.columns if Trait.KNOWN in column.traits]
        copied = {column.name for column in self.copied}
        key = [c for name in table.key if copied >= set(table.key) and (c := table.column(name))]
        names = ", ".join(identifier(column.name) for column in key)
        sorted_by = {column.name for column in key}
        if self.entry.order_by is not None:
            renamed = {self.entry.rename.get(name, name): name for name in copied}
            sorted_by = {renamed[name] for name in columns_in(self.entry.order_by, renamed)}
        has_nulls = any(column.may_be_null for column in columns if column.name in sorted_by)
        return Table(
            name=table.name,
            columns=tuple(column.describe() for column in columns),
            engine=Engine("MergeTree"),
            stored_in=table.name,
            partition_by=self.partitioning.key(),
            order_by=f"({names})" if len(key) > 1 else names,
            settings={"allow_nullable_key": "1"} if has_nulls else {},
            comment=table.comment,
            shard_by=shard_key([column.describe() for column in key]),
            has_chosen_partitions=True,
            syncs_rows=self.entry.syncs_rows,
            row_key=tuple(column.name for column in self.row_key),
            skipped_changes=self.entry.skipped_changes,
            notes=notes,
        )


AnyLayout = Layout[SqlColumn]


@dataclass(frozen=True, kw_only=True)
class _Choice:
    """A partitioning as the bucket stores it, because partitions cannot follow a table's growth."""

    format: Literal[1] = 1
    column: str = ""
    every: Period | None = None
    width: int = 0
    hashes: int = 0

    def applied_to(self, table: AnyTable) -> Partitioning | None:
        """Returns the partitioning, or None if the table has no such column of a fitting type."""
        if not self.column:
            return Whole()
        column = table.column(self.column)
        if column and self.every and column.form is Form.DATE:
            return ByPeriod(column, self.every)
        if column and self.width and column.is_integer:
            return ByRange(column, self.width)
        if column and self.hashes and Trait.HASHABLE in column.traits:
            return ByHash(column, self.hashes)
        return None


def choose_partitioning(
    server: Server, bucket: Bucket, table: AnyTable, entry: TableSettings
) -> Partitioning:
    """Returns the partitioning that `partition_by` asks for, or else one that is chosen once."""
    given, prefix = _as_configured(table, entry), folder("sources", server.kind, *table.name)
    if given and given.column:
        if not entry.copies(given.column.name):
            raise UsageError(f"`partition_by`: {given.column.name} of {table.name} is not copied.")
        # Judged once: a table that grows past the limit has been loaded, and must stay fresh.
        key = f"{prefix}accepted-{short_hash(given.key())}.json"
        if bucket.get(key) is None:
            rows = list_partitions(server, table, given, _MAX_PARTITIONS)
            _refuse_too_many(table, len(rows), max(table.rows, sum(rows.values())))
            bucket.write(key, _Choice(column=given.column.name))
    if given:
        return given
    key = f"{prefix}partitioning.json"
    stored = bucket.read(key, _Choice)
    kept = stored and stored.applied_to(table)
    if kept and (kept.column is None or entry.copies(kept.column.name)):
        return kept
    choice = _choose(server, table, entry)
    bucket.write(key, choice)
    return choice.applied_to(table) or Whole()


def _as_configured(table: AnyTable, entry: TableSettings) -> Partitioning | None:
    given = entry.partition_by
    if given is None:
        return None
    if isinstance(given, str):
        if given.lower() in ("", "none") and not table.column(given):
            return Whole()
        given = PartitionBy(column=given)
    column = table.column(given.column)
    if column is None:
        names = ", ".join(column.name for column in table.columns)
        raise UsageError(
            f"`partition_by`: {table.name} has no column {given.column}. It has: {names}."
        )
    if column.form is Form.DATE and not given.width:
        return ByPeriod(column, given.every or "month")
    if column.is_integer and not given.every:
        usual = _BIGINT_WIDTH if column.plain_type.endswith("64") else _INT_WIDTH
        return ByRange(column, given.width or usual)
    raise UsageError(
        f"`partition_by`: {column.name} of {table.name} is {column.declared}. Name a date or "
        "time column (with `every`), or an integer column (with `width`)."
    )


def _refuse_too_many(table: AnyTable, partitions: int, rows: int) -> None:
    """Raises at too many partitions: each is a part, and ClickHouse slows and then fails."""
    if partitions > _MAX_PARTITIONS or (
        partitions > _MANY_PARTITIONS and rows < partitions * _FEW_ROWS
    ):
        count = f"over {_MAX_PARTITIONS:,}" if partitions > _MAX_PARTITIONS else f"{partitions:,}"
        raise MigrationError(
            f"{table.name} would have {count} partitions for about {rows:,} rows, which makes too "
            "many parts. Give `partition_by` a longer `every`, a greater `width` or another column."
        )


def _choose(server: Server, table: AnyTable, entry: TableSettings) -> _Choice:
    """Returns the first candidate that gives a sound number of partitions."""
    usable = [c for c in table.columns if entry.copies(c.name) and Trait.VIRTUAL not in c.traits]
    most = max(_MANY_PARTITIONS, min(_MAX_PARTITIONS // 2, 4 * table.rows // PARTITION_ROWS))
    for choice in _candidates(server, table, usable):
        cut = choice.applied_to(table)
        if cut and len(list_partitions(server, table, cut, _MAX_PARTITIONS)) <= most:
            return choice
    return _Choice()


def _candidates(server: Server, table: AnyTable, usable: list[SqlColumn]) -> Iterator[_Choice]:
    # Neighbours in the key lie together on disk, and new rows gather in the last partition.
    for column in usable:
        is_ordered = column.name in table.key[:1] or Trait.COUNTER in column.traits
        if column.is_integer and is_ordered and column.name in table.indexed:
            yield from _ranges(server, table.sql, column)
    if server.rows(f"SELECT 1 FROM {table.sql} LIMIT 1 OFFSET {PARTITION_ROWS}"):
        for choice in _without_integer_key(server, table, usable):
            if _spreads_rows(server, table, choice):
                yield choice


def _without_integer_key(
    server: Server, table: AnyTable, usable: list[SqlColumn]
) -> Iterator[_Choice]:
    indexed = [column for column in usable if column.name in table.indexed]
    for column in indexed:
        # A row that changes should stay in its partition.
        if column.form is Form.DATE and Trait.SET_ON_UPDATE not in column.traits:
            yield _Choice(column=column.name, every="month")
            yield _Choice(column=column.name, every="day")
    count = min(_MOST_HASHES, 2 ** math.ceil(math.log2(max(8, table.rows / PARTITION_ROWS))))
    for column in sorted(usable, key=lambda c: (c.name not in table.key, c not in indexed)):
        if column.is_integer:
            yield from _ranges(server, table.sql, column, count)
        elif column.form is Form.DATE:
            yield _Choice(column=column.name, every="month")
        elif Trait.HASHABLE in column.traits:
            yield _Choice(column=column.name, hashes=count)


def _ranges(server: Server, source: str, column: SqlColumn, count: int = 0) -> Iterator[_Choice]:
    """Yields a width that gives `count` ranges, or else widths that suit the densest end.

    One stray value would distort a width that is taken from the whole span.
    """
    name = column.sql
    [(low, high)] = server.rows(f"SELECT MIN({name}), MAX({name}) FROM {source}")
    if low is None:
        yield _Choice(column=column.name, width=PARTITION_ROWS)
        return
    if count:
        yield _Choice(column=column.name, width=_rounded((high - low) // count))
        return
    spans = [
        abs(value - end)
        for end, order in ((low, "ASC"), (high, "DESC"))
        for (value,) in server.rows(
            f"SELECT {name} FROM {source} WHERE {name} IS NOT NULL ORDER BY {name} {order} "
            f"LIMIT 1 OFFSET {PARTITION_ROWS}"
        )
    ]
    if not spans:
        rows = server.rows(f"SELECT COUNT({name}) FROM {source}")[0][0]
        spans = [max(PARTITION_ROWS, (high - low) * PARTITION_ROWS // rows)]
    for factor in (1, 10, 1000):
        yield _Choice(column=column.name, width=_rounded(min(spans) * factor))


def _spreads_rows(server: Server, table: AnyTable, choice: _Choice) -> bool:
    """Returns False if most rows would fall into one large partition."""
    cut = choice.applied_to(table)
    rows = list(list_partitions(server, table, cut, _MAX_PARTITIONS).values()) if cut else []
    return len(rows) > 1 and max(rows) <= max(4 * PARTITION_ROWS, sum(rows) // 4)


def _rounded(width: int) -> int:
    """Rounds to one significant digit."""
    return min(10**18, max(1, round(width, 1 - len(str(width)))))
