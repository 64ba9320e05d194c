"""Turns one table's row events into batches in the staging area.

A batch is a Parquet file. Each row has a partition's id and the columns that locate a changed row,
named by their positions. Where some changes are skipped it has the whole image, in log order.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow
from pyarrow import compute, parquet

from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.sources.mysql.binlog import rows
from migration_assets.sources.mysql.binlog.events import HEADER, UnreadableEventError
from migration_assets.sources.mysql.binlog.rows import Cell, Change
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.index import Batch, batches_folder
from migration_assets.sources.mysql.partitioning import NO_VALUE, ByRange
from migration_assets.sources.mysql.periods import ByPeriod
from migration_assets.sources.mysql.rows.arrays import of_numbers, of_texts
from migration_assets.sources.mysql.rows.scanning import Images, Values, scan
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.keys import new_attempt

PARTITION, IS_LIVE = "partition", "is_live"

_ORDER = "order"
# These bound the memory that a transaction of any size takes.
_SCANNED_BYTES, _BATCH_BYTES = 2**22, 2**22
_EVENT_OVERHEAD = 100
# Of a date or time, these hold at least its day.
_DAY_BYTES = 4

# Events that can be scanned together: their table's cells, their kind, and their images' columns.
_Group = tuple[tuple[Cell, ...], Change, tuple[int, ...]]


# Arrow's own allocator keeps tens of megabytes for each thread.
pyarrow.set_memory_pool(pyarrow.system_memory_pool())


def field(column: MySqlColumn) -> str:
    return f"c{column.position}"


def to_parquet(table: Any) -> bytes:
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(
        table, sink, use_dictionary=[PARTITION], write_statistics=False, write_page_checksum=True
    )
    return bytes(sink.getvalue())


class Collector:
    """For one look. Raises UnreadableEventError, after which its batches mean nothing."""

    def __init__(self, layout: Layout, bucket: Bucket) -> None:
        self._layout, self._bucket = layout, bucket
        self._skipped = layout.entry.skipped_changes
        self._columns = layout.copied if self._skipped else layout.locator
        self._events: dict[_Group, list[tuple[int, bytes]]] = defaultdict(list)
        self._count = self._bytes = self._oldest = 0
        self._scanned: list[Any] = []
        self._batches: list[Batch] = []

    def add(self, cells: tuple[Cell, ...], event: bytes, change: Change) -> None:
        if change in self._skipped:
            return
        body, at, (before, _), (after, _) = rows.opened(event, len(cells))
        sides = (before, after) if change == "update" else (before,)
        self._events[cells, change, sides].append((self._count, body[at:]))
        self._count += 1
        self._bytes += len(body) + _EVENT_OVERHEAD
        self._oldest = self._oldest or HEADER.unpack_from(event)[0]
        if self._bytes > _SCANNED_BYTES:
            self._scan()
            if sum(table.nbytes for table in self._scanned) > _BATCH_BYTES:
                self._stage()

    def finish(self) -> list[Batch]:
        self._scan()
        if self._scanned:
            self._stage()
        return self._batches

    def _scan(self) -> None:
        groups, self._events, self._bytes = self._events, defaultdict(list), 0
        cut = self._layout.partitioning.column
        wanted = [column.position for column in (*self._columns, cut) if column]
        for (cells, change, sides), events in groups.items():
            if len(cells) < len(self._layout.table.columns) or (cut and cut.is_virtual):
                raise UnreadableEventError("the log lacks a column")
            numbers, bodies = zip(*events, strict=True)
            first, *others = scan(bodies, cells, sides, wanted)
            if not first.columns.keys() >= set(wanted):
                raise UnreadableEventError("an image without a column that is needed")
            # What an image after an update leaves out has not changed.
            tables = [self._table(cells, first.columns | i.columns) for i in (first, *others)]
            if self._skipped:
                tables = _in_order(tables, first, np.array(numbers), change)
            elif others and tables[0].equals(tables[1]):
                del tables[1]
            self._scanned += tables

    def _table(self, cells: tuple[Cell, ...], values: dict[int, Values]) -> Any:
        def array(column: MySqlColumn) -> Any:
            own, cell = values[column.position], cells[column.position]
            if column.is_integer:
                return own.integers(cell.size, is_unsigned=column.is_unsigned)
            return own.strings()

        arrays, cut = {field(c): array(c) for c in self._columns}, self._layout.partitioning
        if cut.column is None:
            ids = pyarrow.repeat(of_texts([WHOLE_TABLE])[0], len(next(iter(arrays.values()))))
        elif isinstance(cut, ByRange):
            numbers = array(cut.column)
            width = of_numbers(np.array([cut.width])).cast(numbers.type)[0]
            quotients = compute.divide(numbers, width)
            ids = quotients.cast(pyarrow.string())
        else:
            raw = array(cut.column)
            raw = compute.binary_slice(raw, 0, _DAY_BYTES) if isinstance(cut, ByPeriod) else raw
            decode = rows.decoder(cells[cut.column.position], is_unsigned=False)
            coded = raw.dictionary_encode()
            names = [cut.id_of(decode(value)) for value in coded.dictionary.to_pylist()]
            ids = of_texts(names).take(coded.indices)
        return pyarrow.table({PARTITION: ids.fill_null(of_texts([NO_VALUE])[0]), **arrays})

    def _stage(self) -> None:
        table, self._scanned = pyarrow.concat_tables(self._scanned), []
        if self._skipped:
            table = table.sort_by(_ORDER).drop_columns(_ORDER)
        counts = table[PARTITION].value_counts().to_pylist()
        file = f"{batches_folder(self._layout.name)}{new_attempt()}.parquet"
        self._bucket.put(file, to_parquet(table))
        keys = {count["values"]: count["counts"] for count in counts}
        self._batches.append(Batch(file=file, keys=keys, oldest_change=self._oldest))


def _in_order(tables: list[Any], images: Images, numbers: Any, change: Change) -> list[Any]:
    """An update takes one row away, and then puts one."""
    order = (numbers[images.events] << 32) + 2 * images.places
    signs = {"insert": [True], "update": [False, True], "delete": [False]}[change]
    return [
        table.append_column(IS_LIVE, pyarrow.repeat(is_live, len(table))).append_column(
            _ORDER, of_numbers(order + side)
        )
        for side, (table, is_live) in enumerate(zip(tables, signs, strict=True))
    ]
