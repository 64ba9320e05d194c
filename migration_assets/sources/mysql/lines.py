"""SQL that has MySQL print a row as one exact line, which is what the checksum covers.

clickhouse/digests/mysql.py prints the same line from the target's values.
"""

from collections.abc import Sequence

from migration_assets.clickhouse.digests.mysql import ESCAPES, NULL, SEPARATOR
from migration_assets.sources.mysql import timestamps
from migration_assets.sources.mysql.columns import Form, MySqlColumn
from migration_assets.sources.mysql.quoting import identifier, literal

EPOCH, EARLIEST, LATEST = "1970-01-01", "1900-01-01", "2299-12-31"
# Starts the hex of text that Unicode cannot spell. No UTF-8 holds this byte.
UNSPELLABLE = b"\xfc"

_UTF8 = ("utf8", "utf8mb3", "utf8mb4")
_ALWAYS_SPELLABLE = ("", "latin1", "ucs2", "utf16", "utf16le", "utf32")
_SMALLEST_NORMAL = "POW(2, -1022)"


def line_sql(columns: Sequence[MySqlColumn]) -> str:
    """Also keeps the line in @line, so that the server prints each row once."""
    fields = [_or_null(column) if column.may_be_null else _field(column) for column in columns]
    # A value that grows past max_allowed_packet turns NULL, which the quicker CONCAT_WS would skip.
    if any(map(_may_grow, columns)):
        return f"(@line := CONCAT({literal(b'')}, {joined(fields)}))"
    return f"(@line := CONCAT_WS({literal(SEPARATOR)}, {', '.join(fields)}))"


def joined(fields: Sequence[str]) -> str:
    return f", {literal(SEPARATOR)}, ".join(fields)


def is_zero_date(column: MySqlColumn) -> str:
    """True for any day that the calendar lacks, and false for NULL."""
    text = _date_text(column)
    day, last_day = f"SUBSTRING({text}, 9, 2)", f"DAY(LAST_DAY(CONCAT(LEFT({text}, 8), '01')))"
    is_real = f"{text} >= '0001' AND {day} + 0 BETWEEN 1 AND IFNULL({last_day}, 0)"
    return f"(({is_real}) IS FALSE AND {text} IS NOT NULL)"


def is_out_of_range(column: MySqlColumn) -> str:
    is_inside = f"LEFT({_date_text(column)}, 10) BETWEEN '{EARLIEST}' AND '{LATEST}'"
    return f"(({is_inside}) IS FALSE AND NOT {is_zero_date(column)})"


def substitutions(columns: Sequence[MySqlColumn]) -> dict[str, str]:
    """For each policy in force, SQL that counts the values that it changes in a row."""
    counts: dict[str, list[str]] = {}
    for column in columns:
        if column.form is Form.DATE and column.dates.zero != "stop":
            became = "NULL" if column.dates.zero == "nullify" else EPOCH
            counts.setdefault(f"zero dates set to {became}", []).append(is_zero_date(column))
        if column.form is Form.DATE and column.dates.out_of_range == "clamp":
            counts.setdefault("dates clamped", []).append(is_out_of_range(column))
    return {name: " + ".join(tests) for name, tests in counts.items()}


def _may_grow(column: MySqlColumn) -> bool:
    return column.form is Form.BYTES or (column.form is Form.TEXT and column.charset not in _UTF8)


def _date(column: MySqlColumn) -> str:
    """The value as text, after the user's policies."""
    fraction = column.sizes[0]

    def moment(day: str, time: str, digit: str) -> str:
        tail = f" {time}{'.' * bool(fraction)}{digit * fraction}"
        return literal(day if column.data_type == "date" else day + tail)

    text, cases = _date_text(column), []
    if column.dates.zero != "stop":
        substitute = "NULL" if column.dates.zero == "nullify" else moment(EPOCH, "00:00:00", "0")
        cases.append(f"WHEN {is_zero_date(column)} THEN {substitute}")
    if column.dates.out_of_range == "clamp":
        first, last = moment(EARLIEST, "00:00:00", "0"), moment(LATEST, "23:59:59", "9")
        cases.append(f"WHEN {is_out_of_range(column)} THEN IF({text} < '2', {first}, {last})")
    if cases:
        return f"CASE {' '.join(cases)} ELSE {text} END"
    return text if column.is_local else identifier(column.name)


def _bytes(column: MySqlColumn) -> str:
    return f"CONCAT({literal(b'')}, {identifier(column.name)})"


def _date_text(column: MySqlColumn) -> str:
    return timestamps.utc_text(column) if column.is_local else f"CONCAT({identifier(column.name)})"


def _or_null(column: MySqlColumn) -> str:
    stored = _date(column) if column.form is Form.DATE else identifier(column.name)
    return f"IF({stored} IS NULL, {literal(NULL)}, {_field(column)})"


def _field(column: MySqlColumn) -> str:
    name = identifier(column.name)
    match column.form:
        case Form.INTEGER | Form.DECIMAL:
            is_padded = column.data_type in ("bit", "year") or "zerofill" in column.declared
            return f"({name} + 0)" if is_padded else name
        case Form.FLOAT:
            return _float_bits(f"({name} * 1e0)")
        case Form.DATE:
            return _date(column)
        case Form.DURATION:
            seconds = f"HOUR({name}) * 3600 + MINUTE({name}) * 60 + SECOND({name})"
            sign = f"IF(LEFT({name}, 1) = '-', -1, 1)"
            return f"((({seconds}) * 1000000 + MICROSECOND({name})) * {sign})"
        case Form.BYTES:
            value = _bytes(column)
            for byte, escape in ESCAPES.items():
                value = f"REPLACE({value}, {literal(byte)}, {literal(escape)})"
            return value
        case Form.TEXT | Form.UUID:
            return _utf8(name, column.charset)


def _utf8(name: str, charset: str) -> str:
    if charset in _UTF8:
        return name
    converted = f"CONVERT({name} USING utf8mb4)"
    if charset in _ALWAYS_SPELLABLE:
        return converted
    # The server silently puts a question mark for a character that it cannot convert.
    before, after = (f"CHAR_LENGTH(REPLACE({text}, '?', ''))" for text in (name, converted))
    shown = f"CONCAT({literal(UNSPELLABLE)}, HEX({name}))"
    return f"IF({before} > {after}, {shown}, {converted})"


def _float_bits(value: str) -> str:
    """Scaling by a power of two is exact. The logarithm is not, so it only comes close."""
    size = f"ABS({value})"
    normal = f"GREATEST({size}, {_SMALLEST_NORMAL})"
    near = f"LEAST(FLOOR(LOG2({normal}) + 0.5), 1023)"
    exponent = f"({near} - ({normal} < POW(2, {near})))"
    return (
        f"(((ATAN2({value}, -1) < 0) << 63) + (CAST({exponent} + 1022 AS UNSIGNED) << 52)"
        f" + CAST({size} / POW(2, {exponent}) * POW(2, 52) AS UNSIGNED))"
    )
