"""The kinds of event, and the fields of those that are not rows."""

import struct
import zlib
from collections.abc import Iterator

from migration_assets.sources.mysql.packets import packed_integer

HEADER = struct.Struct("<IBIIIH")  # time, kind, server, size, end, flags
BODY = HEADER.size
KIND_AT, FLAGS_AT = 4, 17
IGNORABLE_FLAG = 0x80


class Kind:
    """Plain numbers: an enum's members are slow to reach in the reader's loops."""

    QUERY = 2
    ROTATE = 4
    FORMAT_DESCRIPTION = 15
    XID = 16
    TABLE_MAP = 19
    GTID = 33
    ANONYMOUS_GTID = 34
    XA_PREPARE = 38
    PARTIAL_UPDATE = 39
    PAYLOAD = 40
    TAGGED_GTID = 42
    MARIADB_GTID = 162
    COMPRESSED_QUERY = 165


TRANSACTION_STARTS = frozenset(
    {Kind.GTID, Kind.ANONYMOUS_GTID, Kind.TAGGED_GTID, Kind.MARIADB_GTID}
)
# Events that change no row themselves.
HARMLESS = frozenset(
    {
        3: "stop",
        4: "rotate",
        5: "an integer for the next statement",
        13: "a random seed for the next statement",
        14: "a variable for the next statement",
        15: "format description",
        16: "commit",
        27: "heartbeat",
        28: "ignorable",
        29: "the statement behind the next rows",
        35: "previous GTIDs",
        36: "transaction context",
        37: "view change",
        41: "heartbeat",
        160: "the statement behind the next rows",
        161: "checkpoint",
        163: "GTID list",
        164: "start of encryption",
    }
)
_LARGEST_EVENT = 2**30
_COMPRESSION_FIELD, _UNCOMPRESSED = 2, 255


class UnreadableEventError(Exception):
    """Its effect on rows is unknown."""


def statement(event: bytes) -> bytes:
    """A query event's text, in its client's character set."""
    database_size, _, status_size = struct.unpack_from("<BHH", event, BODY + 8)
    text = event[BODY + 13 + status_size + database_size + 1 :]
    return inflated(text) if event[KIND_AT] == Kind.COMPRESSED_QUERY else text


def default_database(event: bytes) -> str:
    """Of a query event."""
    size, _, status_size = struct.unpack_from("<BHH", event, BODY + 8)
    return event[BODY + 13 + status_size :][:size].decode(errors="replace")


def inflated(data: bytes) -> bytes:
    """MariaDB's compression: a byte that sizes the length, the length, then zlib."""
    try:
        return zlib.decompress(data[1 + (data[0] & 7) :])
    except zlib.error as error:
        raise UnreadableEventError(str(error)) from None


def unpacked(payload: bytes) -> Iterator[bytes]:
    """The events of one of MySQL's compressed transactions, inflated one at a time."""
    import pyarrow

    fields, at = {}, BODY
    while payload[at]:
        field, at = packed_integer(payload, at)
        size, at = packed_integer(payload, at)
        fields[field], at = packed_integer(payload, at)[0], at + size
    stream = pyarrow.BufferReader(pyarrow.py_buffer(payload).slice(at + 1))
    if fields.get(_COMPRESSION_FIELD) != _UNCOMPRESSED:
        stream = pyarrow.CompressedInputStream(stream, "zstd")
    try:
        while header := stream.read(BODY):
            size = HEADER.unpack(header)[3]
            if not BODY <= size <= _LARGEST_EVENT:
                raise UnreadableEventError(f"an event of {size} bytes")
            yield header + stream.read(size - BODY)
    except OSError as error:
        raise UnreadableEventError(str(error)) from None
