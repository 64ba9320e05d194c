"""Tunnel's two encodings of rows."""

import struct

import pyarrow as pa
import pyarrow.compute as pc
from odps import types
from odps.crc import Crc32c

from migration_assets_tests.sources.maxcompute.stand_in.store import SECONDS_AND_NANOS

CHUNK = 65536

_END_OF_ROW, _ROW_COUNT, _CHECKSUM = 33553408, 33554430, 33554431


def _crc(data):
    crc = Crc32c()
    crc.update(bytearray(data))
    return crc.getvalue() & 0xFFFFFFFF


def arrow_frames(rows, *, is_result, batch_rows):
    """Batches with no schema before them, in chunks that each end with a checksum."""
    for position, kind in enumerate(rows.schema.types):
        if pa.types.is_nested(kind) and not (is_result and kind == SECONDS_AND_NANOS):
            wrapped = _in_nanoseconds(pa.concat_arrays(rows[position].chunks))
            rows = rows.set_column(position, rows.schema.names[position], wrapped)
    batches = rows.to_batches(batch_rows)
    return frames(b"".join(pa.concat_batches([batch]).serialize() for batch in batches))


def _in_nanoseconds(array):
    """Puts each TIMESTAMP in 64 bits, where one outside 1677 to 2262 wraps around."""
    kind, nulls = array.type, array.is_null()
    if kind == SECONDS_AND_NANOS:
        seconds, nanos = array.flatten()
        return pc.add(pc.multiply(seconds, 10**9), nanos)
    if pa.types.is_struct(kind):
        fields = list(map(_in_nanoseconds, array.flatten()))
        return pa.StructArray.from_arrays(fields, [field.name for field in kind], mask=nulls)
    if pa.types.is_map(kind):
        entries = map(_in_nanoseconds, (array.keys, array.items))
        return pa.MapArray.from_arrays(array.offsets, *entries, mask=nulls)
    if pa.types.is_list(kind):
        return pa.ListArray.from_arrays(array.offsets, _in_nanoseconds(array.values), mask=nulls)
    return array


def frames(payload):
    whole = len(payload) // CHUNK * CHUNK
    chunks = (payload[start : start + CHUNK] for start in range(0, whole, CHUNK))
    return b"".join(
        [
            struct.pack("!I", CHUNK),
            *(chunk + struct.pack("!I", _crc(chunk)) for chunk in chunks),
            payload[whole:] + struct.pack("!I", _crc(payload)),
        ]
    )


def record_stream(rows, kinds):
    out, checksums = bytearray(), bytearray()
    kinds = [types.validate_data_type(kind) for kind in kinds]
    for row in zip(*rows.columns, strict=True):
        summed = bytearray()
        for number, (kind, value) in enumerate(zip(kinds, row, strict=True), 1):
            if value.is_valid:
                out += _varint(number << 3 | 2)
                summed += struct.pack("<i", number)
                _write(kind, value, out, summed)
        out += _varint(_END_OF_ROW << 3) + _varint(_crc(summed))
        checksums += struct.pack("<I", _crc(summed))
    out += _varint(_ROW_COUNT << 3) + _varint(len(rows) * 2)
    return bytes(out + _varint(_CHECKSUM << 3) + _varint(_crc(checksums)))


def _write(kind, value, out, summed):
    if isinstance(kind, types.Array):
        _write_items([(kind.value_type, item) for item in value.values], out, summed)
    elif isinstance(kind, types.Map):
        for inner, items in zip(
            (kind.key_type, kind.value_type), value.values.flatten(), strict=True
        ):
            _write_items([(inner, item) for item in items], out, summed)
    elif isinstance(kind, types.Struct):
        fields = [(inner, value[name]) for name, inner in kind.field_types.items()]
        _write_items(fields, out, summed, is_counted=False)
    elif value.type == SECONDS_AND_NANOS:
        seconds, nanos = value["sec"].as_py(), value["nano"].as_py()
        out += _varint((seconds << 1) ^ (seconds >> 63)) + _varint(nanos << 1)
        summed += struct.pack("<qi", seconds, nanos)
    elif pa.types.is_integer(value.type) or pa.types.is_temporal(value.type):
        number = value.value if pa.types.is_temporal(value.type) else value.as_py()
        out += _varint((number << 1) ^ (number >> 63))
        summed += struct.pack("<q", number)
    elif pa.types.is_floating(value.type) or pa.types.is_boolean(value.type):
        packed = struct.pack({1: "?", 32: "<f", 64: "<d"}[value.type.bit_width], value.as_py())
        out += packed
        summed += packed
    else:
        text = value.as_py()
        text = text if isinstance(text, bytes) else f"{text:f}".encode()
        out += _varint(len(text)) + text
        summed += text


def _write_items(items, out, summed, *, is_counted=True):
    out += _varint(len(items)) * is_counted
    for kind, item in items:
        out.append(not item.is_valid)
        if item.is_valid:
            _write(kind, item, out, summed)


def _varint(number):
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])
