"""Encodes lines of text into a file as they come, which saves a spool's trip to the disk."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.sources.engine.connection import Connection, assignments, block_limits

# How far a block may outgrow its size if later rows are wider than the first.
_MOST_GROWTH = 6


class Pipe:
    def __init__(
        self,
        connection: Connection,
        size: int,
        layout: FileLayout,
        block_bytes: int,
        widest_row: int,
    ) -> None:
        self._connection, self._size, self._layout = connection, size, layout
        self._block_bytes, self._widest_row = block_bytes, widest_row
        self._table = f"{connection.database}.rows"

    def lay(self, structure: str, values: Sequence[str], summary: str) -> None:
        layout, kind, rows = self._layout, self._layout.format, self._table
        file = ", ".join(map(literal, (kind.name, str(self._connection.file), kind.compression)))
        named = ", ".join(map("{} AS {}".format, layout.encoded(values), layout.names))
        self._connection.set(layout.settings)
        self._connection.execute(
            f"CREATE TABLE {rows} ({structure}) ENGINE = Null; "
            f"CREATE MATERIALIZED VIEW {rows}_encoded ({layout.structure}) ENGINE = File({file}) "
            f"SETTINGS {assignments(layout.settings)} AS SELECT {named} FROM {rows}; "
            f"CREATE MATERIALIZED VIEW {rows}_summed ENGINE = Memory "
            f"AS SELECT {summary} FROM {rows}"
        )

    def fill(self, chunks: Iterator[bytes]) -> bool:
        """Takes chunks of tab-separated rows until the file is full. False once they run out."""
        if (first := next(chunks, None)) is None:
            return False
        # Each block starts the views afresh, which takes as long as parsing half a megabyte.
        usual = self._block_bytes
        rows = max(1, usual * first.count(b"\n") // len(first))
        self._connection.set(
            block_limits(self._widest_row, rows=rows, usual=usual, widest=_MOST_GROWTH * usual)
        )
        given = chain([first], chunks)
        return (
            self._connection.insert(self._table, given, "TabSeparated", self._size)[1] >= self._size
        )

    def summaries(self) -> list[list[Any]]:
        """One for each block of the rows that are waiting in the file."""
        return self._connection.rows(f"SELECT * FROM {self._table}_summed")

    def write(self, name: str) -> None:
        """Stages the file, and starts another."""
        self._connection.upload(name, self._layout)
        self._connection.execute(f"TRUNCATE TABLE {self._table}_summed")
