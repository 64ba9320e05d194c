"""What a type is made of, once its aliases and storage wrappers are gone."""

import re
from dataclasses import replace

from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.types.parser import DataType, parse_type

INTEGER_BITS = {
    f"{sign}Int{bits}": bits for sign in ("", "U") for bits in (8, 16, 32, 64, 128, 256, 512)
}
FLOAT_BITS = {"BFloat16": 16, "Float32": 32, "Float64": 64}
ENUMS = ("Enum8", "Enum16")

# Bits of storage: the most digits that they hold.
DECIMAL_DIGITS = {32: 9, 64: 18, 128: 38, 256: 76, 512: 153}

_ALIASES = {
    "Point": "Tuple(Float64, Float64)",
    "MultiPoint": "Array(Point)",
    "Ring": "Array(Point)",
    "LineString": "Array(Point)",
    "MultiLineString": "Array(LineString)",
    "Polygon": "Array(Ring)",
    "MultiPolygon": "Array(Polygon)",
}

_STORED_AS = {
    "Bool": "UInt8",
    "Date": "UInt16",
    "Date32": "Int32",
    "DateTime": "UInt32",
    "DateTime64": "Int64",
    "Time": "Int32",
    "Time64": "Int64",
    "Enum8": "Int8",
    "Enum16": "Int16",
    "IPv4": "UInt32",
}


def underlying(type: DataType) -> DataType:
    """The type that functions see. Only the outermost level is resolved."""
    if type.name in ("LowCardinality", "SimpleAggregateFunction"):
        return underlying(type.children[0])
    if type.name == "Nested":
        return DataType("Array", (DataType("Tuple", type.arguments),))
    if type.name in _ALIASES:
        return parse_type(_ALIASES[type.name])
    if sized := re.fullmatch(r"Decimal(\d+)", type.name):
        return DataType("Decimal", (str(DECIMAL_DIGITS[int(sized[1])]), *type.parameters))
    return replace(type, field=None)


def stored_integer(type: DataType) -> str | None:
    """The integer type with the same bytes, for types that are a count of something."""
    if type.name in INTEGER_BITS:
        return type.name
    if type.name == "Decimal":
        digits = int(type.parameters[0])
        return f"Int{min(bits for bits, most in DECIMAL_DIGITS.items() if digits <= most)}"
    return "Int64" if type.name.startswith("Interval") else _STORED_AS.get(type.name)


def scale(type: DataType) -> int:
    """Digits after the point."""
    if type.name == "Decimal":
        return int(type.parameters[1]) if len(type.parameters) > 1 else 0
    if type.name in ("DateTime64", "Time64"):
        return int(type.parameters[0]) if type.parameters else 3
    return 0


def widest_decimal(type: DataType) -> DataType:
    """The Decimal with the most digits in the same bytes."""
    digits = DECIMAL_DIGITS[INTEGER_BITS[str(stored_integer(type))]]
    return replace(type, arguments=(str(digits), str(scale(type))))


def enum_labels(type: DataType) -> list[str]:
    """Each label as a quoted SQL literal."""
    return [member.rpartition("=")[0].strip() for member in type.parameters]


def enum_codes(type: DataType) -> list[str]:
    return [member.rpartition("=")[2].strip() for member in type.parameters]


def with_state_version(type: DataType, version: str | None = None) -> DataType:
    """An AggregateFunction that names the version of its serialized form, by default its own.

    Servers print no version for 0, yet some read a missing one as their latest.
    """
    *printed, function = type.parameters
    return replace(type, arguments=(version or "".join(printed) or "0", function, *type.children))


def type_literal(type: DataType | str) -> str:
    # With no dollar sign left, a label or field name cannot pass for a template's placeholder.
    return literal(str(type)).replace("$", r"\x24")


def cast(expression: str, type: DataType | str) -> str:
    return f"CAST({expression}, {type_literal(type)})"


def to_count(expression: str, type: DataType) -> str:
    """The stored integer of a value: its days, ticks, code or unscaled digits."""
    if type.name in INTEGER_BITS:
        return expression
    if type.name == "Time64":
        expression = cast(expression, f"Decimal(18, {scale(type)})")
    if type.name in ("Decimal", "DateTime64", "Time64"):
        return f"reinterpret({expression}, '{stored_integer(type)}')"
    return f"to{stored_integer(type)}({expression})"


def from_count(expression: str, type: DataType) -> str:
    """The reverse of `to_count`. Unlike CAST, it never clamps or consults a time zone."""
    if type.name == "Date32":
        return f"(toDate32('1970-01-01') + toInt32({expression}))"
    if type.name == "Time64":
        return cast(from_count(expression, DataType("Decimal", ("18", str(scale(type))))), type)
    if type.name in ("Decimal", "Date", "DateTime", "DateTime64"):
        return f"reinterpret({cast(expression, str(stored_integer(type)))}, {type_literal(type)})"
    return cast(expression, type)


def element_name(depth: int) -> str:
    """A lambda's parameter; nested lambdas need distinct ones on old servers."""
    return f"_element{depth}"
