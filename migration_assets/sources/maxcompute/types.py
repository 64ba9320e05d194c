"""What each MaxCompute type is in Arrow and in ClickHouse. Types are pyodps's objects."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from odps import types as odps

from migration_assets.clickhouse.sql.quoting import identifier, literal


class _Scalar(NamedTuple):
    arrow: Any
    clickhouse: str


# Text is labelled binary because MaxCompute does not promise that it is UTF-8.
_TEXT = _Scalar(pa.binary(), "String")
_SCALARS = {
    "tinyint": _Scalar(pa.int8(), "Int8"),
    "smallint": _Scalar(pa.int16(), "Int16"),
    "int": _Scalar(pa.int32(), "Int32"),
    "bigint": _Scalar(pa.int64(), "Int64"),
    "float": _Scalar(pa.float32(), "Float32"),
    "double": _Scalar(pa.float64(), "Float64"),
    "boolean": _Scalar(pa.bool_(), "Bool"),
    "date": _Scalar(pa.date32(), "Date32"),
    "datetime": _Scalar(pa.timestamp("ms", "UTC"), "DateTime64(3, {zone})"),
    "timestamp": _Scalar(pa.timestamp("ns", "UTC"), "DateTime64({digits}, {zone})"),
    "timestamp_ntz": _Scalar(pa.timestamp("ns", "UTC"), "DateTime64({digits}, 'UTC')"),
    **dict.fromkeys(("string", "varchar", "char", "binary", "json"), _TEXT),
}
_COLLECTIONS = ("array", "vector", "map", "struct")
_BARE_DECIMAL = (54, 18)
_MOST_DIGITS_IN_128_BITS = 38

INTEGERS = ("tinyint", "smallint", "int", "bigint")
TIMESTAMPS = ("timestamp", "timestamp_ntz")


def family(kind: Any) -> str:
    """Returns the type's name in lower case, without its parameters."""
    return str(kind.name).split("(")[0].split("<")[0].lower()


def is_collection(kind: Any) -> bool:
    """Says whether the type is an array, a vector, a map or a struct."""
    return family(kind) in _COLLECTIONS


def children(kind: Any) -> list[Any]:
    """Returns the types directly inside a collection."""
    if family(kind) == "struct":
        return list(kind.field_types.values())
    names = ("key_type", "value_type", "element_type")
    return [getattr(kind, name) for name in names if hasattr(kind, name)]


def _parts(kind: Any) -> Iterator[Any]:
    yield kind
    for child in children(kind):
        yield from _parts(child)


def has_timestamp(kind: Any) -> bool:
    """Says whether there is a TIMESTAMP at any depth."""
    return any(family(part) in TIMESTAMPS for part in _parts(kind))


def needs_records(kind: Any) -> bool:
    """Says whether the type has JSON or a bare DECIMAL, which the Arrow stream cannot carry."""
    return any(
        family(part) == "json" or (family(part) == "decimal" and part.precision is None)
        for part in _parts(kind)
    )


def is_supported(kind: Any) -> bool:
    """Says whether values of the type can be read exactly."""
    families = {family(part) for part in _parts(kind)}
    is_known = families <= {*_SCALARS, *_COLLECTIONS, "decimal"}
    # The record stream's reader would pass a TIMESTAMP through the host's time zone.
    return is_known and not (needs_records(kind) and has_timestamp(kind))


def _digits(kind: Any) -> tuple[int, int]:
    """Returns precision and scale. pyodps takes a scale of 0 for none, and so for 18."""
    return (kind.precision, kind.scale or 0) if kind.precision else _BARE_DECIMAL


def arrow_type(kind: Any) -> Any:
    """Returns the type in Tunnel's Arrow stream, which carries no schema of its own."""
    inner = [arrow_type(child) for child in children(kind)]
    match family(kind):
        case "array" | "vector":
            return pa.list_(*inner)
        case "map":
            return pa.map_(*inner)
        case "struct":
            return pa.struct(zip(kind.field_types, inner, strict=True))
        case "decimal":
            is_wide = _digits(kind)[0] > _MOST_DIGITS_IN_128_BITS
            return (pa.decimal256 if is_wide else pa.decimal128)(*_digits(kind))
    return _SCALARS[family(kind)].arrow


def record_type(kind: Any) -> Any:
    """Returns a type with the same encoding, whose values pyodps does not interpret."""
    inner = [record_type(child) for child in children(kind)]
    match family(kind):
        case "array":
            return odps.Array(*inner)
        case "map":
            return odps.Map(*inner)
        case "struct":
            return odps.Struct(zip(kind.field_types, inner, strict=True))
        case "datetime":
            return odps.bigint
    return odps.binary if _SCALARS.get(family(kind)) is _TEXT else kind


def clickhouse_type(kind: Any, zone: str, *, nullable: bool = True, digits: int = 9) -> str:
    """Returns the ClickHouse type. `digits` is for a column that is itself a TIMESTAMP."""
    name = family(kind)
    inner = [
        clickhouse_type(child, zone, nullable=name != "map" or position > 0)
        for position, child in enumerate(children(kind))
    ]
    match name:
        case "array" | "vector":
            return f"Array({inner[0]})"
        case "map":
            return f"Map({', '.join(inner)})"
        case "struct":
            fields = zip(kind.field_types, inner, strict=True)
            return f"Tuple({', '.join(f'{identifier(field)} {text}' for field, text in fields)})"
        case "decimal":
            scalar = "Decimal({}, {})".format(*_digits(kind))
        case _:
            scalar = _SCALARS[name].clickhouse.format(zone=literal(zone), digits=digits)
    return f"Nullable({scalar})" if nullable else scalar


def are_alike(found: Any, expected: Any) -> bool:
    """Says whether two types map alike. A SQL job may give STRING for VARCHAR, for example."""
    return is_supported(found) and clickhouse_type(found, "") == clickhouse_type(expected, "")
