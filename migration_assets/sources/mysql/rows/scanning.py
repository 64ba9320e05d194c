"""Finds chosen columns in many row events at once: each step takes one row from every event."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from migration_assets.sources.mysql.binlog.events import UnreadableEventError
from migration_assets.sources.mysql.binlog.rows import Cell
from migration_assets.sources.mysql.rows.arrays import of_numbers

Numbers = NDArray[np.int64]
_NULL = -1


@dataclass(frozen=True)
class Values:
    """Where one column's values lie in the events' bytes."""

    data: NDArray[np.uint8]
    starts: Numbers
    sizes: Numbers

    def integers(self, size: int, *, is_unsigned: bool) -> Any:
        padded = np.zeros((len(self.starts), 8), np.uint8)
        for place in range(size):
            padded[:, 8 - size + place] = self.data.take(self.starts + place, mode="clip")
        # The shift down extends the sign.
        numbers = padded.view("<u8" if is_unsigned else "<i8")[:, 0] >> 8 * (8 - size)
        return of_numbers(numbers, self.sizes == _NULL)

    def strings(self) -> Any:
        # Taking every second string of a view leaves out the bytes between the values.
        order = np.argsort(self.starts, kind="stable")
        bounds = np.stack([self.starts, self.starts + np.maximum(self.sizes, 0)], axis=1)[order]
        buffers = [None, pyarrow.py_buffer(bounds.ravel()), pyarrow.py_buffer(self.data)]
        view = pyarrow.Array.from_buffers(pyarrow.large_binary(), bounds.size - 1, buffers)
        return view.take(of_numbers(2 * np.argsort(order), self.sizes == _NULL))


@dataclass(frozen=True)
class Images:
    """One side of some row changes: before an update, after it, or the only one."""

    # Each one's event, and its place in that.
    events: Numbers
    places: Numbers
    # By position. A column that the log leaves out is missing.
    columns: dict[int, Values]


def scan(
    bodies: Sequence[bytes], cells: Sequence[Cell], sides: Sequence[int], wanted: Sequence[int]
) -> list[Images]:
    """`bodies` hold only rows. `sides` has a bit for each column of each image of a change."""
    data = np.frombuffer(b"".join(bodies), np.uint8)
    lengths = np.fromiter(map(len, bodies), np.int64, len(bodies))
    if not lengths.all():
        raise UnreadableEventError("an event with no rows")
    ends = np.cumsum(lengths)
    at, events = ends - lengths, np.arange(len(bodies))
    logged = [[n for n in range(len(cells)) if bits >> n & 1] for bits in sides]
    found: list[dict[int, list[tuple[Numbers, Numbers]]]] = [
        {position: [] for position in wanted if position in positions} for positions in logged
    ]
    steps = []
    while len(at):
        steps.append(events)
        for positions, spans in zip(logged, found, strict=True):
            at = _step(data, at, [(n, cells[n]) for n in positions], spans)
        if (at > ends).any():
            raise UnreadableEventError("rows that overrun their event")
        has_more = at < ends
        at, ends, events = at[has_more], ends[has_more], events[has_more]
    places = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    return [
        Images(
            np.concatenate(steps),
            places,
            {n: Values(data, *np.concatenate(own, axis=1)) for n, own in spans.items()},
        )
        for spans in found
    ]


def _step(
    data: NDArray[np.uint8],
    at: Numbers,
    cells: list[tuple[int, Cell]],
    spans: dict[int, list[tuple[Numbers, Numbers]]],
) -> Numbers:
    width = (len(cells) + 7) // 8
    bitmaps = data.take(at + np.arange(width)[:, None], mode="clip")
    has_value = np.unpackbits(~bitmaps, axis=0, bitorder="little").astype(np.int64)
    at = at + width
    for (position, cell), is_there in zip(cells, has_value, strict=False):
        size: Any = cell.size
        for place in range(cell.prefix):
            size = size + (data.take(at + place, mode="clip").astype(np.int64) << 8 * place)
        if position in spans:
            spans[position].append((at + cell.prefix * is_there, np.where(is_there, size, _NULL)))
        at = at + (size + cell.prefix) * is_there
    return at
