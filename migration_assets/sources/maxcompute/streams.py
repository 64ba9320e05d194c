"""One request's rows as Arrow batches, with their checksums verified and nothing converted.

pyodps's own Arrow reader is passed over. It mislabels DECIMAL(p,0), moves times to the host's
zone, refuses a table that has a JSON column, and turns a NULL TIMESTAMP of a SQL result into 1970.
"""

from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

import pyarrow as pa
from odps.models import TableSchema
from odps.tunnel.io.reader import TunnelRecordReader

from migration_assets.sources.maxcompute import types
from migration_assets.sources.maxcompute.frames import Unframed
from migration_assets.sources.maxcompute.timestamps import SECONDS_AND_NANOS, TimestampCheck

_RECORDS_AT_ONCE = 2048


class Streams:
    """Columns that Arrow cannot carry come from the record stream of the same download."""

    def __init__(
        self,
        table: str,
        session: Any,
        columns: Mapping[str, Any],
        *,
        is_result: bool,
        compress: bool,
    ) -> None:
        self._table, self._session, self._compress = table, session, compress
        # The service sends columns in its own order, whatever the order asked for.
        kinds = {c.name: c.type for c in session.schema.simple_columns if c.name in columns}
        self._slow = {name: kind for name, kind in kinds.items() if types.needs_records(kind)}
        # A SQL result has room for every year, but only in a column that is itself a TIMESTAMP.
        wide = [
            n for n, kind in kinds.items() if is_result and types.family(kind) in types.TIMESTAMPS
        ]
        self._narrow_times = {
            name: kind
            for name, kind in kinds.items()
            if types.has_timestamp(kind) and name not in wide
        }
        self._schema = pa.schema(
            (name, SECONDS_AND_NANOS if name in wide else types.arrow_type(kind))
            for name, kind in kinds.items()
            if name not in self._slow
        )

    def read(self, start: int, count: int) -> Generator[Any]:
        """May end early without an error."""
        with ExitStack() as stack:
            if self._slow:
                records = iter(stack.enter_context(closing(self._records(start, count))))
            if not self._schema.names:
                while rows := list(islice(records, _RECORDS_AT_ONCE)):
                    yield pa.record_batch(self._arrays(rows))
                return
            stream = stack.enter_context(
                closing(self._open(start, count, self._schema.names, True))
            )
            payload = Unframed(self._schema.serialize().to_pybytes(), stream)
            times = TimestampCheck(
                self._table,
                self._narrow_times,
                lambda name: self._open(start, count, [name], False),
                stack,
            )
            for received in pa.ipc.open_stream(payload):
                received.validate()
                batch = times.confirm(received)
                if not self._slow:
                    yield batch
                    continue
                rows = list(islice(records, len(batch)))
                fast = dict(zip(batch.schema.names, batch[: len(rows)].columns, strict=True))
                yield pa.record_batch(fast | self._arrays(rows))
                if len(rows) < len(batch):
                    return

    def _open(self, start: int, count: int, names: list[str], arrow: bool) -> Any:
        return self._session._build_input_stream(start, count, self._compress, names, arrow)

    def _records(self, start: int, count: int) -> Any:
        names = list(self._slow)
        schema = TableSchema.from_lists(names, list(map(types.record_type, self._slow.values())))

        def reopen(done: int, **_: object) -> Any:
            return self._open(start + done, count - done, names, False) if done < count else None

        return TunnelRecordReader(schema, reopen)

    def _arrays(self, rows: list[Any]) -> dict[str, Any]:
        return {
            name: pa.array([row[position] for row in rows], types.arrow_type(kind))
            for position, (name, kind) in enumerate(self._slow.items())
        }
