"""The row hash between ClickHouse and ByteHouse, whose engine left ClickHouse at 21.8.

cityHash64 sees only 64-bit integers, strings and arrays of hashes: never a NULL, a float, or text
that depends on a time zone. A map's entries count in any order, because a byte map keeps none.
"""

from collections.abc import Sequence

from migration_assets.clickhouse.row_hashes import native
from migration_assets.clickhouse.types.parser import (
    INTEGER_BITS,
    DataType,
    element_name,
    stored_integer,
    to_count,
    underlying,
)
from migration_assets.model.errors import MigrationError

SCHEME = "portable-1"

_TERMS = {
    "String": "{}",
    "FixedString": "{}",
    "Float32": "toUInt64(reinterpretAsUInt32({}))",
    "Float64": "reinterpretAsUInt64({})",
    "UUID": "toString({})",
    "IPv6": "toString({})",
}


def row_hash(values: Sequence[tuple[str, str, str]]) -> str:
    """Builds the hash of a row. Raises for a type that ByteHouse cannot hash."""
    return native.row_hash(values, _terms)


def _hash(value: str, data_type: DataType, depth: int) -> str:
    return f"cityHash64({', '.join(_terms(value, data_type, depth))})"


def _terms(value: str, declared: DataType, depth: int) -> list[str]:
    data_type, element = underlying(declared), element_name(depth)
    inner = data_type.children
    match data_type.name:
        case "Nullable":
            present = _hash(f"assumeNotNull({value})", inner[0], depth)
            return [f"toUInt64(isNull({value}))", f"if(isNull({value}), toUInt64(0), {present})"]
        case "Array":
            return [f"arrayMap({element} -> {_hash(element, inner[0], depth + 1)}, {value})"]
        case "Map":
            key = f"{element}_key"
            entry = f"{_hash(key, inner[0], depth + 1)}, {_hash(element, inner[1], depth + 1)}"
            arrays = f"mapKeys({value}), mapValues({value})"
            return [f"arraySort(arrayMap(({key}, {element}) -> cityHash64({entry}), {arrays}))"]
        case "Tuple" if inner:
            fields = enumerate(inner, 1)
            return [_hash(f"tupleElement({value}, {n})", field, depth) for n, field in fields]
    return [_scalar_term(value, data_type)]


def _scalar_term(value: str, data_type: DataType) -> str:
    if data_type.name in _TERMS:
        return _TERMS[data_type.name].format(value)
    if integer := stored_integer(data_type):
        count = to_count(value, data_type)
        return f"toInt64({count})" if INTEGER_BITS[integer] <= 64 else f"toString({count})"
    raise MigrationError(f"{data_type} has no checksum that ByteHouse can compute.")
