"""Finds chosen columns in row events, and steps over the rest without decoding it."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple, get_args

from migration_assets.model.table import TableName
from migration_assets.sources.mysql.binlog.events import (
    BODY,
    KIND_AT,
    UnreadableEventError,
    inflated,
)
from migration_assets.sources.mysql.packets import packed_integer

Change = Literal["insert", "update", "delete"]


class RowsKind(NamedTuple):
    change: Change
    has_extra_header: bool
    is_compressed: bool


ROWS_KINDS = {
    first + number: RowsKind(change, has_extra_header, is_compressed)
    for first, has_extra_header, is_compressed in (
        (23, False, False),
        (30, True, False),
        (166, False, True),
        (169, True, True),
    )
    for number, change in enumerate(get_args(Change))
}
TABLE_ID = slice(BODY, BODY + 6)
# Stands for a column that a row's image leaves out.
ABSENT = ...

_DATE, _TIMESTAMP, _DATETIME, _TIME = 10, 17, 18, 19
_BIT, _DECIMAL, _STRING = 16, 246, 254
_INTEGERS = {1: 1, 2: 2, 9: 3, 3: 4, 8: 8}
_FIXED = {**_INTEGERS, _DATE: 3, 13: 1}
_WITH_FRACTION = {_TIMESTAMP: 4, _DATETIME: 5, _TIME: 3}
_FLOATS = (4, 5)
_VARCHARS = (15, 141)
_BLOBS = (140, 242, 245, 252, 255)
_ENUM_AND_SET = (247, 248)
_DIGIT_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4)


class Cell(NamedTuple):
    """How a column is stored: in `size` bytes, or after a length of `prefix` bytes."""

    type: int
    size: int = 0
    prefix: int = 0


def table_name(table_map: bytes) -> TableName:
    at = BODY + 8
    second = at + table_map[at] + 2
    names = (table_map[start + 1 : start + 1 + table_map[start]] for start in (at, second))
    return TableName(*(name.decode() for name in names))


def table_cells(table_map: bytes) -> tuple[Cell, ...]:
    at = BODY + 8
    at += table_map[at] + 2
    count, at = packed_integer(table_map, at + table_map[at] + 2)
    metadata = iter(table_map[packed_integer(table_map, at + count)[1] :])
    return tuple(_cell(kind, metadata.__next__) for kind in table_map[at : at + count])


def _cell(kind: int, metadata: Callable[[], int]) -> Cell:
    if kind in _FIXED or kind in _FLOATS:
        return Cell(kind, _FIXED.get(kind) or metadata())
    if kind in _WITH_FRACTION:
        return Cell(kind, _WITH_FRACTION[kind] + (metadata() + 1) // 2)
    if kind in _BLOBS:
        return Cell(kind, prefix=metadata())
    if kind not in (*_VARCHARS, _BIT, _DECIMAL, _STRING):
        # The old time types among them: the log does not say how long their fractions are.
        raise UnreadableEventError(f"a column of type {kind}")
    first, second = metadata(), metadata()
    if kind == _BIT:
        return Cell(kind, second + bool(first))
    if kind == _DECIMAL:
        return Cell(kind, sum(n // 9 * 4 + _DIGIT_BYTES[n % 9] for n in (first - second, second)))
    if kind == _STRING and first in _ENUM_AND_SET:
        return Cell(first, second)
    is_long = first & 0x30 != 0x30 if kind == _STRING else second > 0
    return Cell(kind, prefix=1 + is_long)


def decoder(cell: Cell, *, is_unsigned: bool) -> Callable[[bytes], Any]:
    """Gives an integer, a day's text in UTC, or a string's bytes."""
    if cell.type in _INTEGERS:
        return lambda raw: int.from_bytes(raw, "little", signed=not is_unsigned)
    if cell.type in (15, _STRING):
        return bytes
    if cell.type not in _DAYS:
        raise UnreadableEventError(f"a partition column of type {cell.type}")
    return _DAYS[cell.type]


def _day_of_date(raw: bytes) -> str:
    packed = int.from_bytes(raw, "little")
    return f"{packed >> 9:04}-{packed >> 5 & 15:02}-{packed & 31:02}"


def _day_of_datetime(raw: bytes) -> str:
    packed = int.from_bytes(raw[:3], "big") >> 1 & 0x3FFFFF
    year, month = divmod(packed >> 5, 13)
    return f"{year:04}-{month:02}-{packed & 31:02}"


def _day_of_timestamp(raw: bytes) -> str:
    seconds = int.from_bytes(raw[:4], "big")
    return time.strftime("%Y-%m-%d", time.gmtime(seconds)) if any(raw) else "0000-00-00"


_DAYS = {_DATE: _day_of_date, _DATETIME: _day_of_datetime, _TIMESTAMP: _day_of_timestamp}

# Bytes to skip; then a value's length prefix or fixed size, and where to put it (-1: nowhere).
_Step = tuple[int, int, int, int]


class RowReader:
    """For the row events of one table map."""

    def __init__(self, cells: tuple[Cell, ...], wanted: tuple[int, ...]) -> None:
        if any(position >= len(cells) for position in wanted):
            raise UnreadableEventError("fewer columns than the table has now")
        self._cells, self._wanted = cells, wanted
        self._route = lru_cache(maxsize=4096)(self._find_route)

    def images(self, event: bytes) -> list[list[Any]]:
        """The wanted columns of each image: bytes, None or ABSENT. An update's come in pairs."""
        event, at, present, other = opened(event, len(self._cells))
        images, end, route = [], len(event), self._route
        while at < end:
            bits, null_bytes = present
            steps, rest, blank = route(bits, event[at : at + null_bytes])
            at += null_bytes
            values = blank.copy()
            for skip, prefix, size, place in steps:
                at += skip + prefix
                if prefix == 1:
                    size = event[at - 1]  # noqa: PLW2901
                elif prefix:
                    size = int.from_bytes(event[at - prefix : at], "little")  # noqa: PLW2901
                if place >= 0:
                    values[place] = event[at : at + size]
                at += size
            at += rest
            images.append(values)
            present, other = other, present
        if at != end or not images:
            raise UnreadableEventError("rows that overrun their event")
        return images

    def _find_route(self, present: int, nulls: bytes) -> tuple[list[_Step], int, list[Any]]:
        steps, skip, blank = [], 0, list[Any]([ABSENT] * len(self._wanted))
        null_bits = int.from_bytes(nulls, "little")
        logged = (n for n in range(len(self._cells)) if present >> n & 1)
        for number, position in enumerate(logged):
            cell = self._cells[position]
            place = self._wanted.index(position) if position in self._wanted else -1
            if place >= 0:
                blank[place] = None
            if null_bits >> number & 1:
                continue
            if cell.prefix or place >= 0:
                steps.append((skip, cell.prefix, cell.size, place))
                skip = 0
            else:
                skip += cell.size
        return steps, skip, blank


def opened(event: bytes, columns: int) -> tuple[bytes, int, tuple[int, int], tuple[int, int]]:
    """Where the rows start, and the columns of the first image and of the second."""
    if event[KIND_AT] not in ROWS_KINDS:
        raise UnreadableEventError("a partial update")
    change, has_extra_header, is_compressed = ROWS_KINDS[event[KIND_AT]]
    at = BODY + 8
    if has_extra_header:
        at += event[at] | event[at + 1] << 8
    count, at = packed_integer(event, at)
    if count != columns:
        raise UnreadableEventError("rows that do not fit their table map")
    width = (count + 7) // 8
    present = other = _presence(event[at : at + width], count)
    at += width
    if change == "update":
        other = _presence(event[at : at + width], count)
        at += width
    if is_compressed:
        event, at = inflated(event[at:]), 0
    return event, at, present, other


@lru_cache(maxsize=1024)
def _presence(bitmap: bytes, count: int) -> tuple[int, int]:
    """Which columns an image has, and the size of its NULL bitmap."""
    bits = int.from_bytes(bitmap, "little") & (1 << count) - 1
    if not bits:
        raise UnreadableEventError("an image with no columns")
    return bits, (bits.bit_count() + 7) // 8
