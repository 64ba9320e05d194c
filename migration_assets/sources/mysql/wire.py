"""Turns a result of lines into tab-separated text, by the chunk rather than by the row.

The query ends each line with a mark, so that arrays can find the rows. The packets' own lengths
then confirm them. Any packet that they do not confirm is taken singly.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from migration_assets.clickhouse.digests.mysql import ESCAPE, SEPARATOR
from migration_assets.model.errors import MigrationError
from migration_assets.sources.mysql.connection import Session
from migration_assets.sources.mysql.packets import HEADER, Packets, packed_integer

LINE_END = ESCAPE + b"$"
# Packet headers become a first field of this name, which is cheaper than cutting them out.
FILLER_COLUMN = "filler"

_CHUNK_BYTES = 2**19
_FILLER, _NULL = ord("-"), 0xFB
_FILLERS = int.from_bytes(bytes([_FILLER]) * HEADER)
_LONGEST_HEADER = HEADER + 4
# By its first byte, where in a packet the value's length ends.
_LAST_OF_PREFIX = HEADER + np.array([0] * 0xFC + [2, 3])
_TO_TSV = bytes.maketrans(SEPARATOR + ESCAPE, b"\t\\")
_SEPARATOR_TO_TAB = np.uint8((ord("\t") - SEPARATOR[0]) % 256)
_TSV_ESCAPES = {b"\\": b"\\\\", b"\t": b"\\t", b"\n": b"\\n"}


def read_lines(session: Session, sql: str) -> Iterator[bytes]:
    """Chunks of whole rows, from a query that selects one column."""
    session.send(sql.encode())
    packets = Packets(session)
    while packets.take() is not None:  # The column's description.
        pass
    while True:
        packets.gather(_CHUNK_BYTES)
        if chunk := _take_many(packets):
            yield chunk
        elif (payload := packets.take()) is not None:
            yield _single(payload)
        else:
            session.is_reusable = True
            return


def _take_many(packets: Packets) -> bytes:
    data = np.frombuffer(packets.data, np.uint8, offset=packets.start)
    marks = np.flatnonzero(data[:-1] == LINE_END[0])
    ends = marks[data[marks + 1] == LINE_END[1]] + len(LINE_END)
    # A header's bytes may spell the mark by chance.
    ends = ends[np.diff(ends, prepend=0) > _LONGEST_HEADER + 1]
    starts = np.concatenate(([0], ends))[:-1]
    lengths = _headers(data)[starts] & 0xFFFFFF
    prefixes = data[starts + HEADER]
    is_row = (starts + HEADER + lengths == ends) & (prefixes < 0xFE) & (lengths < 0xFFFFFF)
    count = len(ends) if is_row.all() else int(is_row.argmin())
    if not count:
        return b""
    starts, ends, prefixes = starts[:count], ends[:count], prefixes[:count]
    text = bytearray(memoryview(packets.data)[packets.start : packets.start + ends[-1]])
    packets.start += len(text)
    edited = np.frombuffer(text, np.uint8)
    last = starts + _LAST_OF_PREFIX[prefixes]
    _headers(edited)[starts] = _FILLERS
    if prefixes.max() >= 0xFC:
        _headers(edited)[last - HEADER] = _FILLERS
    edited[last] = SEPARATOR[0]
    if any(byte in text for byte in _TSV_ESCAPES):
        return _escaped(bytes(text))
    # The mark's two bytes end this row and start the next one's filler.
    edited[ends - 2], edited[ends - 1] = ord("\n"), _FILLER
    escapes = marks[marks < ends[-1]]
    edited[escapes[edited[escapes] == ESCAPE[0]]] = ord("\\")
    # As `translate` would, but several times faster, and with no hold on the interpreter.
    shifts = (edited == SEPARATOR[0]).view(np.uint8)
    shifts *= _SEPARATOR_TO_TAB
    edited += shifts
    return bytes(memoryview(text)[:-1])


def _headers(data: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """A view of the four bytes that start at each place."""
    return np.ndarray((max(0, len(data) - HEADER + 1),), "<u4", data, strides=(1,))


def _single(payload: bytes) -> bytes:
    if payload[0] == _NULL:
        raise MigrationError(
            "A row is longer than the source's max_allowed_packet. Raise that, for example with "
            "SET GLOBAL max_allowed_packet = 1073741824, or leave the large column out."
        )
    return _escaped(b"-" + SEPARATOR + payload[packed_integer(payload, 0)[1] :])


def _escaped(text: bytes) -> bytes:
    for byte, escape in _TSV_ESCAPES.items():
        text = text.replace(byte, escape)
    return text.replace(LINE_END, b"\n").translate(_TO_TSV)
