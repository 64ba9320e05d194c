"""One thread's use of chdb: a database of its own, and a file to upload."""

import json
import secrets
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from migration_assets.clickhouse.node import QuerySettings
from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.clickhouse.types import TYPE_SETTINGS
from migration_assets.model.errors import CancelledError, MigrationError
from migration_assets.sources.engine.process import connect, private_folder
from migration_assets.staging.bucket import Bucket

BLOCK_ROWS = 16_384

_NARROW_ROW = 2**11
# One thread and small blocks: exports run side by side, and each must take little memory.
_SETTINGS: QuerySettings = {
    **TYPE_SETTINGS,
    "session_timezone": "UTC",
    "async_insert": 0,
    "max_threads": 1,
    "max_insert_threads": 1,
    "max_block_size": BLOCK_ROWS,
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


class Connections:
    """Those that are open, so that another thread can stop them."""

    def __init__(self) -> None:
        self._open: set[Any] = set()
        self._cancelled = threading.Event()

    @contextmanager
    def open(self, bucket: Bucket) -> Iterator["Connection"]:
        folder = private_folder()
        with connect(folder) as link:
            connection = Connection(link, folder, bucket, self._cancelled)
            self._open.add(link)
            try:
                connection.set(_SETTINGS)
                connection.execute(f"CREATE DATABASE {connection.database} ENGINE = Memory")
                yield connection
            finally:
                self._open.discard(link)
                connection.file.unlink(missing_ok=True)
                link.query(f"DROP DATABASE IF EXISTS {connection.database} SYNC")

    def cancel(self) -> None:
        self._cancelled.set()
        for link in list(self._open):
            link.interrupt()


class Connection:
    def __init__(self, link: Any, folder: Path, bucket: Bucket, cancelled: threading.Event) -> None:
        self._link, self._bucket, self._cancelled = link, bucket, cancelled
        self.database = f"export_{secrets.token_hex(8)}"
        self.file = folder / f"{self.database}.out"

    def execute(self, sql: str) -> bytes:
        with self._guarded():
            return bytes(self._link.query(sql, "JSONCompactEachRow").bytes())

    def set(self, settings: QuerySettings) -> None:
        self.execute(f"SET {assignments(settings)}")

    def rows(self, sql: str) -> list[list[Any]]:
        """A small result, with values as JSON has them."""
        lines = self.execute(f"{sql} SETTINGS output_format_json_validate_utf8 = 1").splitlines()
        return [json.loads(line) for line in lines]

    def insert(
        self, table: str, chunks: Iterable[bytes], input_format: str, most: int
    ) -> tuple[int, int]:
        """Takes chunks of whole rows until it has `most` bytes. Returns the rows and bytes."""
        size = 0
        # A file table joins blocks until they have this many rows, however wide those are.
        self.set({"max_block_size": 1})
        sql = f"INSERT INTO {table}"
        with self._guarded(), self._link.send_insert(sql, input_format) as inserter:
            for chunk in chunks:
                self._check_not_cancelled()
                inserter.append(chunk)
                if (size := size + len(chunk)) >= most:
                    break
            return inserter.finish().rows_written, size

    def upload(self, name: str, layout: FileLayout) -> None:
        """Stages `file`, whose key is `name` and the format's extension."""
        self._bucket.upload(f"{name}.{layout.format.extension}", self.file)
        self.file.unlink()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        self._check_not_cancelled()
        try:
            yield
        except RuntimeError as error:
            self._check_not_cancelled()
            cause = str(error).split("DB::Exception: ")[-1][:600]
            raise MigrationError(
                f"The worker could not encode the rows in {tempfile.gettempdir()}: {cause}"
            ) from None

    def _check_not_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError("The run was cancelled.")


def assignments(settings: QuerySettings) -> str:
    return ", ".join(f"{name} = {literal(value)}" for name, value in settings.items())


def block_limits(widest_row: int, *, rows: int, usual: int, widest: int) -> QuerySettings:
    """Weighing a block after each row slows the parser, so narrow rows are only counted."""
    is_narrow = 0 < widest_row <= _NARROW_ROW
    return {
        "max_insert_block_size": min(rows, widest // widest_row) if is_narrow else rows,
        "input_format_max_block_size_bytes": 0 if is_narrow else usual,
    }
