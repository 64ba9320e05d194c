"""Chooses a table's partitions: as the user says, or else once and for good."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from migration_assets.config.mysql import PartitionBy, Period
from migration_assets.config.tables import TableSettings
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.sources.mysql.columns import Form, MySqlColumn
from migration_assets.sources.mysql.connection import Server
from migration_assets.sources.mysql.listing import MAX_PARTITIONS, list_partitions
from migration_assets.sources.mysql.partitioning import (
    ByHash,
    ByRange,
    Partitioning,
    Whole,
)
from migration_assets.sources.mysql.periods import ByPeriod
from migration_assets.sources.mysql.quoting import identifier
from migration_assets.sources.mysql.schema import MySqlTable

PARTITION_ROWS = 500_000

# Alibaba DTS's widths.
_BIGINT_WIDTH, _INT_WIDTH = 2**54, 2**22
_MANY_PARTITIONS, _FEW_ROWS = 1_000, 1_000
_MOST_HASHES = 256
_HASHABLE_TYPES = ("char", "varchar", "binary", "varbinary")
_HASHABLE_CHARSETS = ("", "binary", "ascii", "utf8", "utf8mb3", "utf8mb4")


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Stored in the bucket, because a table's partitions cannot follow its growth."""

    format: Literal[1] = 1
    column: str = ""
    every: Period | None = None
    width: int = 0
    hashes: int = 0

    def applied_to(self, table: MySqlTable) -> Partitioning | None:
        """None if the table has no such column, or not of that type."""
        if not self.column:
            return Whole()
        column = table.column(self.column)
        if column and self.every and column.form is Form.DATE:
            return ByPeriod(column, self.every)
        if column and self.width and column.is_integer:
            return ByRange(column, self.width)
        return (
            ByHash(column, self.hashes) if column and self.hashes and _is_hashable(column) else None
        )


def as_configured(table: MySqlTable, entry: TableSettings) -> Partitioning | None:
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
        usual = _BIGINT_WIDTH if column.data_type == "bigint" else _INT_WIDTH
        return ByRange(column, given.width or usual)
    raise UsageError(
        f"`partition_by`: {column.name} of {table.name} is {column.declared}. Name a date or "
        "time column (with `every`), or an integer column (with `width`)."
    )


def choose(server: Server, table: MySqlTable, copied: list[MySqlColumn]) -> Choice:
    """The first way that gives a sound number of partitions."""
    for choice in _candidates(server, table, copied):
        cut = choice.applied_to(table)
        if cut and len(list_partitions(server, table, cut)) <= max(
            _MANY_PARTITIONS, min(MAX_PARTITIONS // 2, 4 * table.rows // PARTITION_ROWS)
        ):
            return choice
    return Choice()


def refuse_too_many(table: MySqlTable, partitions: int, rows: int) -> None:
    """Each partition is at least one part, and ClickHouse slows and then fails with too many."""
    if partitions > MAX_PARTITIONS or (
        partitions > _MANY_PARTITIONS and rows < partitions * _FEW_ROWS
    ):
        count = f"over {MAX_PARTITIONS:,}" if partitions > MAX_PARTITIONS else f"{partitions:,}"
        raise MigrationError(
            f"{table.name} would have {count} partitions for about {rows:,} rows, which makes too "
            "many parts. Give `partition_by` a longer `every`, a greater `width` or another column."
        )


def _candidates(server: Server, table: MySqlTable, copied: list[MySqlColumn]) -> Iterator[Choice]:
    source = identifier(*table.name)
    usable = [column for column in copied if not column.is_virtual]
    first = next((column for column in usable if column.name in table.key[:1]), None)
    indexed = [column for column in usable if column.name in table.indexed]
    # Neighbours in the key lie together on disk, and new rows gather in the last partition.
    for column in indexed:
        if column.is_integer and (column is first or "auto_increment" in column.extra):
            yield from _ranges(server, source, column)
    if server.rows(f"SELECT 1 FROM {source} LIMIT 1 OFFSET {PARTITION_ROWS}"):
        yield from _without_integer_key(server, table, usable)


def _without_integer_key(
    server: Server, table: MySqlTable, usable: list[MySqlColumn]
) -> Iterator[Choice]:
    source = identifier(*table.name)
    indexed = [column for column in usable if column.name in table.indexed]
    for column in indexed:
        # A row that changes should stay in its partition.
        if column.form is Form.DATE and "on update" not in column.extra.lower():
            yield from _spread(server, table, Choice(column=column.name, every="month"))
            yield from _spread(server, table, Choice(column=column.name, every="day"))
    hashes = min(_MOST_HASHES, 2 ** math.ceil(math.log2(max(8, table.rows / PARTITION_ROWS))))
    for column in sorted(usable, key=lambda c: (c.name not in table.key, c not in indexed)):
        if column.is_integer:
            for choice in _ranges(server, source, column, share=hashes):
                yield from _spread(server, table, choice)
        elif column.form is Form.DATE:
            yield from _spread(server, table, Choice(column=column.name, every="month"))
        elif _is_hashable(column):
            yield from _spread(server, table, Choice(column=column.name, hashes=hashes))


def _ranges(server: Server, source: str, column: MySqlColumn, share: int = 0) -> Iterator[Choice]:
    """Widths from the densest end of the column, since one stray value distorts its whole span."""
    name = identifier(column.name)
    [(low, high)] = server.rows(f"SELECT MIN({name}), MAX({name}) FROM {source}")
    if low is None:
        yield Choice(column=column.name, width=PARTITION_ROWS)
        return
    if share:
        yield Choice(column=column.name, width=_rounded((high - low) // share))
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
        yield Choice(column=column.name, width=_rounded(min(spans) * factor))


def _spread(server: Server, table: MySqlTable, choice: Choice) -> Iterator[Choice]:
    """The choice, unless most rows would share one large partition."""
    cut = choice.applied_to(table)
    rows = list(list_partitions(server, table, cut).values()) if cut else []
    if len(rows) > 1 and max(rows) <= max(4 * PARTITION_ROWS, sum(rows) // 4):
        yield choice


def _rounded(width: int) -> int:
    """To one significant digit."""
    return min(10**18, max(1, round(width, 1 - len(str(width)))))


def _is_hashable(column: MySqlColumn) -> bool:
    """Whether MySQL, its log and the target all hold the same bytes."""
    is_same = column.data_type in _HASHABLE_TYPES and column.charset in _HASHABLE_CHARSETS
    return is_same and not column.is_nullable
