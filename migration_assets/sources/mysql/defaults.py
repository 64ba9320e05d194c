"""What MySQL stores in a column that an insert omits, in ClickHouse's SQL."""

import re
from contextlib import suppress
from dataclasses import replace
from datetime import date

from migration_assets.clickhouse.quoting import literal
from migration_assets.model.errors import AccessError
from migration_assets.sources.mysql import lines
from migration_assets.sources.mysql.columns import Form, MySqlColumn
from migration_assets.sources.mysql.connection import Server
from migration_assets.sources.mysql.local_clock import local_now
from migration_assets.sources.mysql.quoting import identifier, unescaped
from migration_assets.sources.mysql.schema import MySqlTable

_CLOCK = re.compile(r"(current_timestamp|now|curdate)(?:\((\d?)\))?", re.IGNORECASE)
_STRING = re.compile(r"(?:_\w+)?'((?:[^'\\]|''|\\.)*)'", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_BITS, _HEX = re.compile(r"b'([01]+)'"), re.compile(r"0x((?:[0-9a-fA-F]{2})*)")
_TIME = re.compile(r"(-?)(\d+):(\d\d):(\d\d)(?:\.(\d+))?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?")


def with_defaults(server: Server, table: MySqlTable) -> MySqlTable:
    """Sets `target_default` on each column whose default ClickHouse can have too."""
    columns = [column for column in table.columns if column.is_known]
    constants = {c.name: v for c in columns if (v := _constant(server, c)) is not None}
    inexact = [
        c for c in columns if c.name in constants and _may_be_inexact(server, c, constants[c.name])
    ]
    exact = _read_exactly(server, table, inexact)
    for column in inexact:
        if column.name in exact:
            constants[column.name] = exact[column.name]
        elif column.form in (Form.TEXT, Form.BYTES):
            del constants[column.name]
    defaults = {
        c.name: _literal(c, constants[c.name]) if c.name in constants else _clock(server, c)
        for c in columns
    }
    return replace(
        table,
        columns=tuple(replace(c, target_default=defaults.get(c.name, "")) for c in table.columns),
    )


def _constant(server: Server, column: MySqlColumn) -> str | bytes | None:
    """Returns the default's value, or None if it has none or is an expression."""
    text = column.default
    if text is None:
        is_implied = column.data_type == "enum" and not (column.is_nullable or column.is_generated)
        return column.labels[0] if is_implied else None
    if column.form is Form.DATE and _CLOCK.fullmatch(text):
        return None
    if column.form is Form.BYTES and (found := _HEX.fullmatch(text)):
        return bytes.fromhex(found[1])
    if not server.is_mariadb:
        if "DEFAULT_GENERATED" not in column.extra:
            return text
        text = unescaped(text)  # MySQL escapes an expression once more.
    if found := _STRING.fullmatch(text):
        return unescaped(found[1], quote="'")
    return text if _NUMBER.fullmatch(text) or _BITS.fullmatch(text) else None


def _may_be_inexact(server: Server, column: MySqlColumn, value: str | bytes) -> bool:
    """information_schema rounds a FLOAT, and shows `?` for emoji and for bytes that are no text."""
    if column.default is None:
        return False
    if column.data_type in ("binary", "varbinary") and not server.is_mariadb:
        return bool(column.default)  # MySQL ends it at the first zero byte.
    if isinstance(value, bytes):
        return False
    if column.form in (Form.TEXT, Form.BYTES):
        return "?" in value or (column.form is Form.BYTES and not value.isascii())
    return column.data_type in ("float", "timestamp") and bool(value.strip("0-:. "))


def _read_exactly(
    server: Server, table: MySqlTable, columns: list[MySqlColumn]
) -> dict[str, str | bytes]:
    """Reads the defaults themselves, which takes a table with a row."""
    forms = {Form.FLOAT: "CONCAT({} * 1e0)", Form.BYTES: "CAST({} AS BINARY)"}
    values = [
        forms.get(c.form, "CONCAT({})").format(f"DEFAULT({identifier(c.name)})") for c in columns
    ]
    with suppress(AccessError):
        sql = f"SELECT {', '.join(values)} FROM {identifier(*table.name)} LIMIT 1"
        for row in server.rows(sql) if columns else ():
            return {c.name: own for c, own in zip(columns, row, strict=True) if own is not None}
    return {}


def _clock(server: Server, column: MySqlColumn) -> str:
    found = _CLOCK.fullmatch(column.default or "")
    if not found or column.form is not Form.DATE:
        return ""
    digits, is_day = min(int(found[2] or 0), column.sizes[0]), found[1].lower() == "curdate"
    if column.data_type == "timestamp":
        return "" if is_day else f"now64({digits}, 'UTC')"
    now = local_now(server, digits)
    return f"toDate32({now})" if now and (is_day or column.data_type == "date") else now


def _literal(column: MySqlColumn, value: str | bytes) -> str:
    """Returns nothing for a value that only MySQL knows how to convert."""
    if isinstance(value, bytes):
        return literal(value.decode()) if value.isascii() else f"unhex('{value.hex().upper()}')"
    match column.form:
        case Form.INTEGER if bits := _BITS.fullmatch(value):
            return str(int(bits[1], 2))
        case Form.INTEGER if value.removeprefix("-").isdigit():
            return str(int(value))
        case Form.DECIMAL | Form.FLOAT if _NUMBER.fullmatch(value):
            return literal(value)  # As a number, a decimal would pass through Float64.
        case Form.DURATION if found := _TIME.fullmatch(value):
            sign, hours, minutes, seconds, fraction = found.groups("")
            whole = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
            return str(int(f"{sign}{whole}{fraction:0<6}"))
        case Form.DATE if _MOMENT.fullmatch(value):
            return _moment(column, value)
        case Form.TEXT | Form.BYTES | Form.UUID:
            return literal(value)
    return ""


def _moment(column: MySqlColumn, text: str) -> str:
    """Applies the table's policies for dates, as a load does."""
    digits = column.sizes[0]
    try:
        date.fromisoformat(text[:10])
    except ValueError:
        if column.dates.zero != "epoch":
            return "NULL" if column.dates.zero == "nullify" else ""
        text = f"{lines.EPOCH} 00:00:00"
    if column.dates.out_of_range == "clamp":
        last = f"{lines.LATEST} 23:59:59.{'9' * digits}".rstrip(".")
        text = min(max(text, f"{lines.EARLIEST} 00:00:00"), last)
    if column.data_type == "date":
        return f"toDate32({literal(text[:10])})"
    return f"toDateTime64({literal(text)}, {digits}, 'UTC')"
