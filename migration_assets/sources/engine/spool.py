"""Rows on the worker's disk, as an SQL table. Fill, query, write, clear, repeat."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.sources.engine.connection import (
    BLOCK_ROWS,
    Connection,
    assignments,
    block_limits,
)

if TYPE_CHECKING:
    import pyarrow

_READ_BYTES, _BLOCK_BYTES, _WIDEST_BLOCK = 2**20, 2 * 2**20, 6 * 2**20
_FEWER_PARTS = {"min_insert_block_size_bytes": 8 * 2**20}
_SORTED = (
    "MergeTree ORDER BY {} SETTINGS index_granularity = 1024, min_bytes_for_wide_part = '1Ti', "
    "max_bytes_to_merge_at_max_space_in_pool = 0, parts_to_delay_insert = 1000000, "
    "parts_to_throw_insert = 1000000, max_compress_block_size = 65536"
)


class Spool:
    def __init__(
        self, connection: Connection, size: int, structure: str, sorted_by: str, widest_row: int
    ) -> None:
        self._connection, self._size = connection, size
        self.table = f"{connection.database}.rows"
        limits = block_limits(widest_row, rows=BLOCK_ROWS, usual=_BLOCK_BYTES, widest=_WIDEST_BLOCK)
        connection.set({**limits, **(_FEWER_PARTS if sorted_by else {})})
        kind = _SORTED.format(sorted_by) if sorted_by else "File(Native)"
        connection.execute(f"CREATE TABLE {self.table} ({structure}) ENGINE = {kind}")

    def fill(self, chunks: Iterator[bytes], input_format: str) -> bool:
        """Takes chunks of whole rows until it is full. False once they have run out."""
        if (first := next(chunks, None)) is None:
            return False
        given = chain([first], chunks)
        rows, size = self._connection.insert(self.table, given, input_format, self._size)
        block = _READ_BYTES * rows // max(size, 1)
        self._connection.set({"max_block_size": max(1, min(block, BLOCK_ROWS))})
        return size >= self._size

    def fill_from_arrow(self, batches: Iterator["pyarrow.RecordBatch"]) -> bool:
        """As `fill`. Columns are matched by name and cast to the spool's types."""
        return self.fill(_arrow_stream(batches), "ArrowStream")

    def use_time_zone(self, zone: str) -> None:
        """Sets the zone of expressions that name none. It starts as UTC."""
        self._connection.set({"session_timezone": zone})

    def rows(self, sql: str) -> list[list[Any]]:
        return self._connection.rows(sql)

    def write(
        self, name: str, layout: FileLayout, expressions: Sequence[str], where: str = "1"
    ) -> None:
        """Stages one file, of an expression for each field and then any digest of the layout."""
        fields, kind = len(layout.fields), layout.format
        values = ", ".join([*layout.encoded(expressions[:fields]), *expressions[fields:]])
        file = (str(self._connection.file), kind.name, layout.structure, kind.compression)
        self._connection.execute(
            f"INSERT INTO FUNCTION file({', '.join(map(literal, file))}) "
            f"SETTINGS {assignments(layout.settings)} "
            f"SELECT {values} FROM {self.table} WHERE {where}"
        )
        self._connection.upload(name, layout)

    def clear(self) -> None:
        self._connection.execute(f"TRUNCATE TABLE {self.table} SYNC")


def _arrow_stream(batches: Iterable["pyarrow.RecordBatch"]) -> Iterator[bytes]:
    for number, batch in enumerate(batches):
        schema = b"" if number else batch.schema.serialize().to_pybytes()
        yield schema + batch.serialize().to_pybytes()
