"""Finds the TIMESTAMP values that Tunnel's Arrow stream had no room for.

It has 64 bits of nanoseconds, which span 1677 to 2262, and an overflowed value can look like any
other. The record stream has every year, so each column with a TIMESTAMP is read from both.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from odps.tunnel.pb.decoder_c import Decoder
from odps.tunnel.wireconstants import ProtoWireConstants

from migration_assets.model.errors import MigrationError
from migration_assets.sources.arrow import as_list
from migration_assets.sources.maxcompute import types

SECONDS_AND_NANOS = pa.struct([("sec", pa.int64()), ("nano", pa.int32())])
NANOS = 10**9

_SPAN = range(-(2**63), 2**63)
# The decoder's method for each type that is not sent as text.
_READERS = {
    **dict.fromkeys((*types.INTEGERS, "date", "datetime"), "read_sint64"),
    "boolean": "read_bool",
    "float": "read_float",
    "double": "read_double",
}


class TimestampCheck:
    """Compares one request's Arrow batches with the record stream of the same rows."""

    def __init__(
        self,
        table: str,
        kinds: Mapping[str, Any],
        open_records: Callable[[str], Any],
        stack: ExitStack,
    ) -> None:
        self._table, self._kinds = table, kinds
        self._records = {
            name: _rows(Decoder(stack.enter_context(closing(open_records(name)))), kind)
            for name, kind in kinds.items()
        }

    def confirm(self, batch: Any) -> Any:
        """Returns the batch. A TIMESTAMP column that overflowed has seconds and nanoseconds."""
        for name, kind in self._kinds.items():
            rows = list(islice(self._records[name], len(batch)))
            exact = sorted(chain.from_iterable(rows))
            if len(rows) == len(batch) and exact == sorted(_ticks(batch[name], kind)):
                continue
            beyond = next((value for value in exact if value not in _SPAN), None)
            # This comparison stands in for the record stream's checksums.
            if len(rows) < len(batch) or beyond is None:
                raise OSError(f"its two encodings of column {name} differ")
            if types.is_collection(kind):
                raise MigrationError(
                    f"Column {name} of {self._table} holds {timestamp_text(beyond)}. Inside an "
                    "ARRAY, MAP or STRUCT, a TIMESTAMP must lie in the years 1677 to 2262. Leave "
                    "the row out with `where`, or name a view that casts it to DATETIME."
                )
            times = [divmod(row[0], NANOS) if row else None for row in rows]
            position = batch.schema.get_field_index(name)
            batch = batch.set_column(position, name, pa.array(times, SECONDS_AND_NANOS))
        return batch


def timestamp_text(nanoseconds: int) -> str:
    """Formats a count of nanoseconds since 1970 for a message."""
    seconds, nanos = divmod(nanoseconds, NANOS)
    try:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    except OverflowError:
        return f"a time {seconds:,} seconds from 1970"
    return f"{moment.isoformat(' ')[:19]}.{nanos:09d} UTC"


def _ticks(array: Any, kind: Any) -> list[int]:
    """Lists the TIMESTAMP values of an Arrow array at any depth, without the NULLs."""
    if not types.has_timestamp(kind):
        return []
    if not types.is_collection(kind):
        return list(array.drop_null().cast(pa.int64()).to_pylist())
    items = array if types.family(kind) == "struct" else as_list(array).flatten()
    arrays = items.flatten() if types.family(kind) in ("struct", "map") else [items]
    pairs = zip(arrays, types.children(kind), strict=True)
    return [tick for child, child_kind in pairs for tick in _ticks(child, child_kind)]


def _rows(decoder: Any, kind: Any) -> Iterator[list[int]]:
    """Yields each record's TIMESTAMP values. pyodps's reader would apply the host's time zone."""
    found: list[int] = []
    read = _reader(decoder, kind, found.append)
    while True:
        field, _ = decoder.read_field_number_and_wire_type()
        if field == 1:
            read()
        elif field == ProtoWireConstants.TUNNEL_END_RECORD:
            decoder.read_uint32()
            yield found.copy()
            found.clear()
        else:
            return


def _reader(decoder: Any, kind: Any, collect: Callable[[int], None]) -> Callable[[], object]:
    """Returns a function that reads one value, and passes each TIMESTAMP in it to `collect`."""
    name = types.family(kind)
    inner = [_reader(decoder, child, collect) for child in types.children(kind)]
    if name in types.TIMESTAMPS:
        return lambda: collect(decoder.read_sint64() * NANOS + decoder.read_sint32())
    if inner:
        return partial(_read_collection, decoder, name, inner)
    read: Callable[[], object] = getattr(decoder, _READERS.get(name, "read_string"))
    return read


def _read_collection(decoder: Any, name: str, children: list[Callable[[], object]]) -> None:
    """A map is two arrays. Each item starts with a flag for NULL, except in a vector."""
    for read in children:
        for _ in range(1 if name == "struct" else decoder.read_uint32()):
            if name == "vector" or not decoder.read_bool():
                read()
