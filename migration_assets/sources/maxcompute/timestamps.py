"""Finds the TIMESTAMP values that a table's Arrow stream had no room for.

It has 64 bits of nanoseconds, which span 1677 to 2262. The record stream has every year.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from odps.tunnel.pb.decoder_c import Decoder
from odps.tunnel.wireconstants import ProtoWireConstants

SECONDS_AND_NANOS = pa.struct([("sec", pa.int64()), ("nano", pa.int32())])

_Time = tuple[int, int] | None
_SPAN = range(-(2**63), 2**63)


class TimestampWitness:
    """For the batches of one request. `open_records` takes a column and the rows to skip."""

    def __init__(
        self, names: list[str], open_records: Callable[[str, int], Any], stack: ExitStack
    ) -> None:
        self._names, self._open, self._stack = names, open_records, stack
        self._records: dict[str, Iterator[_Time]] = {}
        self._rows = 0

    def confirm(self, batch: Any) -> Any:
        """A column with a value beyond the span comes back as seconds and nanoseconds."""
        for name in self._names:
            ticks = batch[name].cast(pa.int64())
            if name not in self._records and _may_have_overflowed(ticks):
                stream = self._stack.enter_context(closing(self._open(name, self._rows)))
                self._records[name] = _times(Decoder(stream))
            if name not in self._records:
                continue
            times = list(islice(self._records[name], len(batch)))
            exact = [time and time[0] * 10**9 + time[1] for time in times]
            if exact == ticks.to_pylist():
                continue
            # This comparison stands in for the record stream's checksums.
            if len(times) < len(batch) or all(value in _SPAN for value in filter(None, exact)):
                raise OSError(f"its two encodings of column {name} differ")
            position = batch.schema.get_field_index(name)
            batch = batch.set_column(position, name, pa.array(times, SECONDS_AND_NANOS))
        self._rows += len(batch)
        return batch


def _may_have_overflowed(ticks: Any) -> bool:
    """Neither 2**64 nor a limit of 64 bits is a whole number of microseconds."""
    is_finer = pc.not_equal(pc.multiply(pc.divide(ticks, 1000), 1000), ticks)
    return bool(ticks.null_count or pc.any(is_finer).as_py())


def _times(decoder: Any) -> Iterator[_Time]:
    """pyodps's own record reader passes them through the host's time zone and pandas."""
    time: _Time = None
    while True:
        field, _ = decoder.read_field_number_and_wire_type()
        if field == 1:
            time = (decoder.read_sint64(), decoder.read_sint32())
        elif field == ProtoWireConstants.TUNNEL_END_RECORD:
            decoder.read_uint32()
            yield time
            time = None
        else:
            return
