"""ClickHouse inside the worker, which writes staged files for sources that cannot.

It touches only a private folder. The bucket's own client uploads the files, so the engine
holds no keys and opens no connection.
"""

import json
import os
import secrets
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.clickhouse.types import TYPE_SETTINGS
from migration_assets.model.errors import CancelledError, MigrationError
from migration_assets.sources.engine_process import connect, private_folder
from migration_assets.staging.bucket import Bucket

if TYPE_CHECKING:
    import pyarrow

# Bounds the disk that one export needs, and stays under the size of a single upload.
_LARGEST_SPOOL = 2**30
_BLOCK_ROWS, _BLOCK_BYTES = 16_384, 2 * 2**20
_LEAST_BLOCK_BYTES = 2**20
_NARROW_ROW, _WIDEST_BLOCK = 2**11, 6 * 2**20
# One thread and small blocks: exports run side by side, and each must take little memory.
_SETTINGS: QuerySettings = {
    **TYPE_SETTINGS,
    "session_timezone": "UTC",
    "async_insert": 0,
    "max_threads": 1,
    "max_insert_threads": 1,
    "max_block_size": _BLOCK_ROWS,
    "min_insert_block_size_rows": 0,
    "min_insert_block_size_bytes": 0,
    "input_format_parallel_parsing": 0,
    "input_format_defaults_for_omitted_fields": 0,
    "input_format_null_as_default": 0,
    "input_format_tsv_detect_header": 0,
    "output_format_parallel_formatting": 0,
    "output_format_parquet_parallel_encoding": 0,
    "output_format_parquet_row_group_size_bytes": 16 * 2**20,
    "compile_expressions": 0,
    "compile_aggregate_expressions": 0,
    "optimize_on_insert": 0,
    "prefer_column_name_to_alias": 1,
    "engine_file_empty_if_not_exists": 1,
    "storage_file_read_method": "pread",
}
_FEWER_PARTS: QuerySettings = {"min_insert_block_size_bytes": 8 * 2**20}
# Each block starts a pipe's views afresh, which takes as long as parsing half a megabyte.
_PIPED_BLOCK, _WIDEST_PIPED_BLOCK = 6 * 2**20, 36 * 2**20
# More would be no faster, and each takes some 80 MB.
_pipes = threading.BoundedSemaphore(max(2, os.cpu_count() or 0))
_SORTED = (
    "MergeTree ORDER BY {} SETTINGS index_granularity = 1024, min_bytes_for_wide_part = '1Ti', "
    "max_bytes_to_merge_at_max_space_in_pool = 0, parts_to_delay_insert = 1000000, "
    "parts_to_throw_insert = 1000000, max_compress_block_size = 65536"
)
_Kind = TypeVar("_Kind", bound="Intake")


class Engine:
    """Starts on first use. Safe across threads; a spool belongs to one."""

    def __init__(self, bucket: Bucket, file_size: int) -> None:
        self.bucket, self.spool_size = bucket, min(file_size, _LARGEST_SPOOL)
        self._connections: set[Any] = set()
        self._cancelled = threading.Event()

    @contextmanager
    def spool(
        self, structure: str, *, sorted_by: str = "", widest_row: int = 0
    ) -> Iterator["Spool"]:
        """`sorted_by` names a column by which the rows will be written out, a few at a time.

        `widest_row` is the most bytes that a row can take, if that is known.
        """
        kind = _SORTED.format(sorted_by) if sorted_by else "File(Native)"
        with self._open(
            Spool, {**_blocks(widest_row), **(_FEWER_PARTS if sorted_by else {})}
        ) as spool:
            spool.execute(f"CREATE TABLE {spool.table} ({structure}) ENGINE = {kind}")
            yield spool

    @contextmanager
    def pipe(
        self,
        structure: str,
        layout: FileLayout,
        values: Sequence[str],
        summary: str,
        widest_row: int,
    ) -> Iterator["Pipe"]:
        """`values` has an expression for each field of the layout. `summary` has aggregates."""
        with _pipes, self._open(Pipe, layout.settings) as pipe:
            pipe.lay(structure, layout, values, summary)
            pipe.widest_row = widest_row
            yield pipe

    @contextmanager
    def _open(self, kind: type[_Kind], settings: QuerySettings) -> Iterator[_Kind]:
        folder = private_folder()
        connection = connect(folder)
        intake = kind(self, connection, folder)
        self._connections.add(connection)
        try:
            intake.execute(f"SET {_assignments({**_SETTINGS, **settings})}")
            intake.execute(f"CREATE DATABASE {intake.database} ENGINE = Memory")
            yield intake
        finally:
            self._connections.discard(connection)
            intake.file.unlink(missing_ok=True)
            with connection:
                connection.query(f"DROP DATABASE IF EXISTS {intake.database} SYNC")

    def cancel(self) -> None:
        self._cancelled.set()
        for connection in list(self._connections):
            connection.interrupt()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Around each call to chdb."""
        self.check_not_cancelled()
        try:
            yield
        except RuntimeError as error:
            self.check_not_cancelled()
            cause = str(error).split("DB::Exception: ")[-1][:600]
            raise MigrationError(
                f"The worker could not encode the rows in {tempfile.gettempdir()}: {cause}"
            ) from None

    def check_not_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("The run was cancelled.")


class Intake:
    """Takes rows as the SQL table `table`, for one thread."""

    def __init__(self, engine: Engine, connection: Any, folder: Path) -> None:
        self._engine, self._connection = engine, connection
        self.database = f"intake_{secrets.token_hex(8)}"
        self.table, self.file = f"{self.database}.rows", folder / f"{self.database}.out"
        self._bytes = self._rows = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= self._engine.spool_size

    def fill(self, chunks: Iterator[bytes], input_format: str) -> bool:
        """Takes chunks of whole rows until it is full. False once they have run out."""
        first = next(chunks, None)
        if first is None:
            return False
        sql = f"INSERT INTO {self.table}"
        self.execute(f"SET {_assignments(self._settings_for(first))}")
        with self._engine.guarded(), self._connection.send_insert(sql, input_format) as inserter:
            for chunk in chain([first], chunks):
                self._engine.check_not_cancelled()
                inserter.append(chunk)
                self._bytes += len(chunk)
                if self.is_full:
                    break
            self._rows += inserter.finish().rows_written
        return self.is_full

    def rows(self, sql: str) -> list[list[Any]]:
        """A small result, with values as JSON has them."""
        lines = self.execute(f"{sql} SETTINGS output_format_json_validate_utf8 = 1").splitlines()
        return [json.loads(line) for line in lines]

    def execute(self, sql: str) -> bytes:
        with self._engine.guarded():
            return bytes(self._connection.query(sql, "JSONCompactEachRow").bytes())

    def _settings_for(self, first_chunk: bytes) -> QuerySettings:
        # A file table joins blocks until they have this many rows, however wide those are.
        return {"max_block_size": 1}

    def _upload(self, name: str, layout: FileLayout) -> None:
        self._engine.bucket.upload(f"{name}.{layout.format.extension}", self.file)
        self.file.unlink()

    def _empty(self, table: str) -> None:
        self.execute(f"TRUNCATE TABLE {table} SYNC")
        self._bytes = self._rows = 0


class Spool(Intake):
    """Keeps the rows on the worker's disk. Add, query, write, clear, repeat."""

    def fill(self, chunks: Iterator[bytes], input_format: str) -> bool:
        has_more = super().fill(chunks, input_format)
        rows = _LEAST_BLOCK_BYTES * self._rows // max(self._bytes, 1)
        self.execute(f"SET max_block_size = {max(1, min(rows, _BLOCK_ROWS))}")
        return has_more

    def fill_from_arrow(self, batches: Iterator["pyarrow.RecordBatch"]) -> bool:
        """As `fill`. Columns are matched by name and cast to the spool's types."""
        return self.fill(_arrow_stream(batches), "ArrowStream")

    def write(
        self, name: str, layout: FileLayout, expressions: Sequence[str], where: str = "1"
    ) -> None:
        """Stages one file, whose key is `name` and the format's extension.

        There is one expression for each field, and then the digest if the layout has one.
        """
        fields, kind = len(layout.fields), layout.format
        values = ", ".join([*layout.encoded(expressions[:fields]), *expressions[fields:]])
        file = map(literal, (str(self.file), kind.name, layout.structure, kind.compression))
        self.execute(
            f"INSERT INTO FUNCTION file({', '.join(file)}) "
            f"SETTINGS {_assignments(layout.settings)} "
            f"SELECT {values} FROM {self.table} WHERE {where}"
        )
        self._upload(name, layout)

    def clear(self) -> None:
        self._empty(self.table)


class Pipe(Intake):
    """Encodes rows into one file as they come, which saves a spool's trip to the disk and back."""

    widest_row = 0

    def lay(self, structure: str, layout: FileLayout, values: Sequence[str], summary: str) -> None:
        self._layout, kind, rows = layout, layout.format, self.table
        file = ", ".join(map(literal, (kind.name, str(self.file), kind.compression)))
        named = ", ".join(map("{} AS {}".format, layout.encoded(values), layout.names))
        self.execute(
            f"CREATE TABLE {rows} ({structure}) ENGINE = Null; "
            f"CREATE MATERIALIZED VIEW {rows}_encoded ({layout.structure}) ENGINE = File({file}) "
            f"SETTINGS {_assignments(layout.settings)} AS SELECT {named} FROM {rows}; "
            f"CREATE MATERIALIZED VIEW {rows}_summed ENGINE = Memory "
            f"AS SELECT {summary} FROM {rows}"
        )

    def summaries(self) -> list[list[Any]]:
        """One for each block of the rows that are waiting in the file."""
        return self.rows(f"SELECT * FROM {self.table}_summed")

    def write(self, name: str) -> None:
        """Stages the file, and starts another."""
        self._upload(name, self._layout)
        self._empty(f"{self.table}_summed")

    def _settings_for(self, first_chunk: bytes) -> QuerySettings:
        rows = _PIPED_BLOCK * first_chunk.count(b"\n") // len(first_chunk)
        blocks = _blocks(self.widest_row, max(rows, 1), _WIDEST_PIPED_BLOCK, _PIPED_BLOCK)
        return {**super()._settings_for(first_chunk), **blocks}


def _arrow_stream(batches: Iterable["pyarrow.RecordBatch"]) -> Iterator[bytes]:
    for number, batch in enumerate(batches):
        schema = b"" if number else batch.schema.serialize().to_pybytes()
        yield schema + batch.serialize().to_pybytes()


def _blocks(
    widest_row: int,
    rows: int = _BLOCK_ROWS,
    widest: int = _WIDEST_BLOCK,
    weight: int = _BLOCK_BYTES,
) -> QuerySettings:
    """Weighing a block after each row slows the parser, so narrow rows are only counted."""
    is_narrow = 0 < widest_row <= _NARROW_ROW
    return {
        "max_insert_block_size": min(rows, widest // widest_row) if is_narrow else rows,
        "input_format_max_block_size_bytes": 0 if is_narrow else weight,
    }


def _assignments(settings: QuerySettings) -> str:
    return ", ".join(f"{name} = {literal(value)}" for name, value in settings.items())
