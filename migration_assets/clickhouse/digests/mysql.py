"""Between MySQL and a target: 64 bits of the SHA-256 of a line that both can print from a row.

sources/mysql/lines.py and row_hash.py are MySQL's half. MD5 would not do, since MySQL 9.6 lacks it
by default. Every function used here is in ByteHouse's fork of ClickHouse 21.8.
"""

from collections.abc import Callable, Sequence

from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import scale, underlying

SCHEME = "mysql-2"

# Neither byte occurs in UTF-8, so only binary values need escapes.
SEPARATOR, ESCAPE = b"\xff", b"\xfd"
ESCAPES = {ESCAPE: ESCAPE + b"xFD", SEPARATOR: ESCAPE + b"xFF"}
NULL = ESCAPE + b"N"

# From an expression, its type on the source and its type here.
Printer = Callable[[str, DataType, DataType], str]


def row_hash(values: Sequence[tuple[str, str, str]]) -> str:
    return hash_sql(line_sql(values, as_text))


def hash_sql(line: str) -> str:
    return big_endian(f"substring(SHA256({line}), 1, 8)")


def big_endian(eight_bytes: str) -> str:
    """Reads the bytes as a number, in the order in which MySQL reads their hex."""
    return f"reinterpretAsUInt64(reverse({eight_bytes}))"


def line_sql(values: Sequence[tuple[str, str, str]], text_of: Printer) -> str:
    """Prints a row as MySQL does. No two rows of a table give the same line."""
    fields = [
        _field(f"({sql})", parse_type(ours), parse_type(held), text_of)
        for sql, ours, held in values
    ]
    return f"concat({f', {_bytes(SEPARATOR)}, '.join(fields)}, '')"


def _field(value: str, source: DataType, held: DataType, text_of: Printer) -> str:
    if not _is_nullable(held):
        return text_of(value, _plain(source), _plain(held))
    present = text_of(f"assumeNotNull({value})", _plain(source), _plain(held))
    return f"if(isNull({value}), {_bytes(NULL)}, {present})"


def as_text(value: str, source: DataType, held: DataType) -> str:
    """Never by way of the source's type, which could hide what a wider column holds."""
    if source.name.startswith("Float"):
        return f"toString(reinterpretAsUInt64(toFloat64({value})))"
    if source.name == "Decimal" or held.name == "Decimal":
        return _with_scale(f"toString({value})", scale(source), scale(held))
    if held.name in ("DateTime", "DateTime64"):
        text = _with_scale(f"toString({value}, 'UTC')", scale(source), scale(held), exact=True)
        return f"replaceOne({text}, ' 00:00:00', '')" if source.name == "Date32" else text
    if source.name == "DateTime64" and held.name in ("Date", "Date32"):
        return _with_scale(f"concat(toString({value}), ' 00:00:00')", scale(source), 0)
    if held.name == "Bool":
        return f"toString(toUInt8({value}))"
    text = f"toString({value})"
    for byte, escape in ESCAPES.items() if source.name == "String" else ():
        text = f"replaceAll({text}, {_bytes(byte)}, {_bytes(escape)})"
    return text


def _with_scale(text: str, digits: int, held_digits: int, *, exact: bool = False) -> str:
    """Pads the fraction, since servers differ on printing a decimal's trailing zeros."""
    if held_digits > digits:
        text = rf"replaceRegexpOne({text}, '\\.0*$|(\\.[0-9]*[1-9])0*$', '\\1')"
    if not digits or (exact and digits == held_digits):
        return text
    point = f"position({text}, '.')"
    printed = f"if({point} = 0, 0, length({text}) - {point} + 1)"
    return f"concat({text}, substring('.{'0' * digits}', 1 + {printed}))"


def _is_nullable(kind: DataType) -> bool:
    return underlying(kind).name == "Nullable"


def _plain(kind: DataType) -> DataType:
    return underlying(underlying(kind).children[0] if _is_nullable(kind) else kind)


def _bytes(value: bytes) -> str:
    """A literal would reach the result's column name, which drivers read as UTF-8."""
    return f"unhex('{value.hex()}')"
