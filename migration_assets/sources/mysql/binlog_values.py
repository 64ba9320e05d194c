"""A value from the binlog as MySQL's SQL, so that the server can look it up or print it."""

import struct
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from migration_assets.sources.mysql.binlog import DIGIT_BYTES, day_of_date
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.quoting import literal
from migration_assets.sources.sql.database import Form, is_real_day

# MySQL's latin1 is Windows' code page, with its five gaps kept as control characters.
_LATIN1 = {n: bytes([n]).decode("cp1252", "ignore") or chr(n) for n in range(0x80, 0xA0)}
# The log holds these in forms of the server's own.
_OPAQUE = ("json", "uuid", "inet4", "inet6")
# More than any clock is put back.
_SHIFT_SECONDS = 3 * 3600


def can_replay(column: MySqlColumn) -> bool:
    """Returns whether `value_sql` is exact. MySQL lists a label's rarer characters as `?`."""
    has_lost_labels = column.data_type in ("enum", "set") and (
        "?" in column.declared or column.charset == "binary"
    )
    return not (column.data_type in _OPAQUE or column.is_virtual or has_lost_labels)


def key_sql(column: MySqlColumn, value: Any) -> str:
    """Returns a plain literal for a key, which an index can serve."""
    return f"'{_moment(column, value)}'" if column.form is Form.DATE else value_sql(column, value)


def equals_sql(column: MySqlColumn, value: Any) -> str:
    """Returns a condition that finds the value, also if the session's time zone is not UTC."""
    if column.is_local:
        return _is_at(column, _moment(column, value))
    return f"{column.sql} = {key_sql(column, value)}"


def local_sql(column: MySqlColumn, value: Any) -> str:
    """Returns `value_sql`, except that a TIMESTAMP is as the session would show it."""
    if column.is_local and value is not None:
        return _local_time(_moment(column, value))
    return value_sql(column, value)


def key_on_target(column: MySqlColumn, raw: bytes) -> bytes:
    """Returns a key that is no integer as the text or bytes that the target has."""
    if column.form is Form.DATE:
        return _moment(column, raw).encode()
    if column.charset == "latin1" and not column.is_raw:
        return raw.decode("latin-1").translate(_LATIN1).encode()
    return column.stored_bytes(raw)


def value_sql(column: MySqlColumn, value: Any) -> str:
    """Returns SQL for a logged value, which is None, an integer, or any other type's bytes."""
    if value is None:
        return "NULL"
    if column.is_integer:
        return str(value)
    return _WRITERS.get(column.data_type, _string)(column, value)


def _string(column: MySqlColumn, raw: bytes) -> str:
    return f"_{column.charset or 'binary'} X'{column.stored_bytes(raw).hex()}'"


def _decimal(column: MySqlColumn, raw: bytes) -> str:
    """Decodes nine digits from four bytes, outwards from the point. A negative one is inverted."""
    precision, scale = column.sizes
    is_negative, whole = not raw[0] & 0x80, precision - scale
    data = bytes(byte ^ 0xFF * is_negative for byte in bytes([raw[0] ^ 0x80]) + raw[1:])
    digits = ""
    for count in filter(None, (whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9)):
        size = DIGIT_BYTES[count]
        digits, data = digits + f"{int.from_bytes(data[:size]):0{count}}", data[size:]
    return f"{'-' * is_negative}{int(digits[:whole] or 0)}{'.' * bool(scale)}{digits[whole:]}"


def _float(_: MySqlColumn, raw: bytes) -> str:
    return f"{struct.unpack('<f' if len(raw) == 4 else '<d', raw)[0]:.17e}"


def _fraction(column: MySqlColumn, hundredths: int, size: int) -> str:
    digits = column.sizes[0]
    return f".{hundredths:0{2 * size}}"[: digits + 1] if digits else ""


def _moment(column: MySqlColumn, raw: bytes) -> str:
    if column.data_type == "date":
        return day_of_date(raw)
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
    if not is_real_day(text):
        text = "0000-00-00"
    kind = "DATE" if column.data_type == "date" else f"DATETIME({column.sizes[0]})"
    return f"CAST('{text}' AS {kind})"


def _time(column: MySqlColumn, raw: bytes) -> str:
    """Decodes a TIME, whose sign is the whole number's, fraction included."""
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


def _is_at(column: MySqlColumn, text: str) -> str:
    """Finds a time in UTC, within a local range that is one point unless clocks change nearby."""
    name, seconds, shift = column.sql, _epoch_seconds(text), _SHIFT_SECONDS
    exact = f"UNIX_TIMESTAMP({name}) = {seconds}"
    if not seconds:
        return exact
    around = f"FROM_UNIXTIME({int(seconds) - shift}), FROM_UNIXTIME({int(seconds) + shift})"
    reach = f"INTERVAL IF(TIMESTAMPDIFF(SECOND, {around}) = {2 * shift}, 0, {shift}) SECOND"
    local = _local_time(text)
    return f"{name} BETWEEN {local} - {reach} AND {local} + {reach} AND {exact}"


def _local_time(text: str) -> str:
    """Returns SQL for a time in UTC as the session shows it."""
    seconds = _epoch_seconds(text)
    return f"FROM_UNIXTIME({seconds})" if seconds else "CAST('0000-00-00' AS DATETIME)"


def _epoch_seconds(text: str) -> Decimal:
    whole, _, fraction = text.partition(".")
    if whole.startswith("0000"):
        return Decimal(0)
    seconds = int(datetime.fromisoformat(whole).replace(tzinfo=UTC).timestamp())
    return Decimal(f"{seconds}.{fraction}")
