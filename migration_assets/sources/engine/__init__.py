"""ClickHouse inside the worker, which writes staged files for sources that cannot.

It touches only a private folder. The bucket's own client uploads the files, so the engine
holds no keys and opens no connection.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.sources.engine.connection import Connections
from migration_assets.sources.engine.pipe import Pipe
from migration_assets.sources.engine.spool import Spool
from migration_assets.staging.bucket import Bucket

__all__ = ["Engine", "Spool"]

# Bounds the disk that one export needs, and stays under the size of a single upload.
_LARGEST_FILL = 2**30
# Of all pipes together. A pipe takes about fifteen times its block in memory.
_PIPED_BYTES, _LEAST_PIPED_BYTES = 9 * 2**20, 2 * 2**20


class Engine:
    """Starts on first use. Safe across threads; a spool or a pipe belongs to one."""

    def __init__(self, bucket: Bucket, file_size: int, concurrency: int = 1) -> None:
        self.bucket, self._size = bucket, min(file_size, _LARGEST_FILL)
        self._connections = Connections()
        pipes = min(concurrency, max(2, os.cpu_count() or 0))  # More would be no faster.
        self._pipes = threading.BoundedSemaphore(pipes)
        self._block_bytes = max(_LEAST_PIPED_BYTES, _PIPED_BYTES // max(2, pipes))

    @contextmanager
    def spool(self, structure: str, *, sorted_by: str = "", widest_row: int = 0) -> Iterator[Spool]:
        """`sorted_by` names a column by which the rows will be written out, a few at a time.

        `widest_row` is the most bytes that a row can take, if that is known.
        """
        with self._connections.open(self.bucket) as connection:
            yield Spool(connection, self._size, structure, sorted_by, widest_row)

    @contextmanager
    def pipe(
        self,
        structure: str,
        layout: FileLayout,
        values: Sequence[str],
        summary: str,
        widest_row: int,
    ) -> Iterator[Pipe]:
        """`values` has an expression for each field of the layout. `summary` has aggregates."""
        with self._pipes, self._connections.open(self.bucket) as connection:
            pipe = Pipe(connection, self._size, layout, self._block_bytes, widest_row)
            pipe.lay(structure, values, summary)
            yield pipe

    def cancel(self) -> None:
        self._connections.cancel()
