"""A value from the binlog as MySQL's SQL, so that the server can look it up or print it."""

import calendar
import struct
import time
from collections.abc import Callable
from typing import Any

from migration_assets.sources.mysql import timestamps
from migration_assets.sources.mysql.columns import DatePolicy, Form, MySqlColumn
from migration_assets.sources.mysql.quoting import identifier, literal

_STRINGS = ("char", "varchar", "binary", "varbinary")
_SAME_ON_TARGET = ("", "binary", "ascii", "utf8", "utf8mb3", "utf8mb4")
# MySQL's latin1 is Windows' code page, with its five gaps kept as control characters.
_LATIN1 = {n: bytes([n]).decode("cp1252", "ignore") or chr(n) for n in range(0x80, 0xA0)}
# The log holds these in forms of the server's own.
_OPAQUE = ("json", "uuid", "inet4", "inet6")
_DIGIT_BYTES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)


def can_locate(column: MySqlColumn) -> bool:
    """Whether a logged value finds its row both in MySQL and on the target."""
    if column.is_virtual:
        return False
    if column.data_type in _STRINGS:
        return column.is_raw or column.charset in (*_SAME_ON_TARGET, "latin1")
    return column.is_integer or (column.form is Form.DATE and column.dates == DatePolicy())


def can_replay(column: MySqlColumn) -> bool:
    """Whether `value_sql` is exact. MySQL lists a label's rarer characters as question marks."""
    has_lost_labels = column.data_type in ("enum", "set") and (
        "?" in column.declared or column.charset == "binary"
    )
    return not (column.data_type in _OPAQUE or column.is_virtual or has_lost_labels)


def key_sql(column: MySqlColumn, value: Any) -> str:
    """A plain literal, which an index can serve."""
    return f"'{_moment(column, value)}'" if column.form is Form.DATE else value_sql(column, value)


def equals_sql(column: MySqlColumn, value: Any) -> str:
    """A condition that finds the value, also if the session's time zone is not UTC."""
    if column.is_local:
        return timestamps.is_at(column, _moment(column, value))
    return f"{identifier(column.name)} = {key_sql(column, value)}"


def local_sql(column: MySqlColumn, value: Any) -> str:
    """As `value_sql`, but a TIMESTAMP is as the session would show it."""
    if column.is_local and value is not None:
        return timestamps.local_time(_moment(column, value))
    return value_sql(column, value)


def key_on_target(column: MySqlColumn, raw: bytes) -> bytes:
    if column.form is Form.DATE:
        return _moment(column, raw).encode()
    if column.charset == "latin1" and not column.is_raw:
        return raw.decode("latin-1").translate(_LATIN1).encode()
    return _padded(column, raw)


def value_sql(column: MySqlColumn, value: Any) -> str:
    """For an integer, or any other value's bytes."""
    if value is None:
        return "NULL"
    if column.is_integer:
        return str(value)
    return _WRITERS.get(column.data_type, _string)(column, value)


def _padded(column: MySqlColumn, raw: bytes) -> bytes:
    return raw.ljust(column.sizes[0], b"\0") if column.data_type == "binary" else raw


def _string(column: MySqlColumn, raw: bytes) -> str:
    return f"_{column.charset or 'binary'} X'{_padded(column, raw).hex()}'"


def _decimal(column: MySqlColumn, raw: bytes) -> str:
    """Nine digits to four bytes, outwards from the point. A negative number is inverted."""
    precision, scale = column.sizes
    is_negative, whole = not raw[0] & 0x80, precision - scale
    data = bytes(byte ^ 0xFF * is_negative for byte in bytes([raw[0] ^ 0x80]) + raw[1:])
    digits = ""
    for count in filter(None, (whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9)):
        size = _DIGIT_BYTES[count]
        digits, data = digits + f"{int.from_bytes(data[:size]):0{count}}", data[size:]
    return f"{'-' * is_negative}{int(digits[:whole] or 0)}{'.' * bool(scale)}{digits[whole:]}"


def _float(_: MySqlColumn, raw: bytes) -> str:
    return f"{struct.unpack('<f' if len(raw) == 4 else '<d', raw)[0]:.17e}"


def _fraction(column: MySqlColumn, hundredths: int, size: int) -> str:
    digits = column.sizes[0]
    return f".{hundredths:0{2 * size}}"[: digits + 1] if digits else ""


def _moment(column: MySqlColumn, raw: bytes) -> str:
    if column.data_type == "date":
        packed = int.from_bytes(raw, "little")
        return f"{packed >> 9:04}-{packed >> 5 & 15:02}-{packed & 31:02}"
    size = 4 if column.data_type == "timestamp" else 5
    packed = int.from_bytes(raw[:size])
    if column.data_type == "timestamp":
        parts = time.gmtime(packed)[:6] if any(raw) else (0,) * 6
    else:
        day = (*divmod(packed >> 22 & 0x1FFFF, 13), packed >> 17 & 31)
        parts = (*day, packed >> 12 & 31, packed >> 6 & 63, packed & 63)
    fraction = _fraction(column, int.from_bytes(raw[size:]), len(raw) - size)
    return "{:04}-{:02}-{:02} {:02}:{:02}:{:02}".format(*parts) + fraction


def _date(column: MySqlColumn, raw: bytes) -> str:
    """A cast makes NULL of 30 February. Every policy treats that day as it does the zero date."""
    text = _moment(column, raw)
    year, month, day = map(int, text[:10].split("-"))
    if not (year and month and 0 < day <= calendar.monthrange(year, month)[1]):
        text = "0000-00-00"
    kind = "DATE" if column.data_type == "date" else f"DATETIME({column.sizes[0]})"
    return f"CAST('{text}' AS {kind})"


def _time(column: MySqlColumn, raw: bytes) -> str:
    """The sign is the whole number's, fraction included."""
    signed, size = int.from_bytes(raw) - (1 << 8 * len(raw) - 1), len(raw) - 3
    packed, rest = divmod(abs(signed), 1 << 8 * size)
    clock = f"{packed >> 12}:{packed >> 6 & 63:02}:{packed & 63:02}{_fraction(column, rest, size)}"
    return f"CAST('{'-' * (signed < 0)}{clock}' AS TIME({column.sizes[0]}))"


def _enum(column: MySqlColumn, raw: bytes) -> str:
    return literal(["", *column.labels][int.from_bytes(raw, "little")])


def _set(column: MySqlColumn, raw: bytes) -> str:
    bits, text = int.from_bytes(raw, "little"), ""
    for number, label in enumerate(column.labels):
        if bits >> number & 1:
            text += "," * bool(text) + label
    return literal(text)


_WRITERS: dict[str, Callable[[MySqlColumn, bytes], str]] = {
    "decimal": _decimal,
    "float": _float,
    "double": _float,
    "bit": lambda _, raw: str(int.from_bytes(raw)),
    "year": lambda _, raw: str(raw[0] and 1900 + raw[0]),
    "date": _date,
    "datetime": _date,
    "timestamp": _date,
    "time": _time,
    "enum": _enum,
    "set": _set,
}
