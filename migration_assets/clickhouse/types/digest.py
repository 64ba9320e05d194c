"""One 64-bit hash a row, equal on every server that holds the same values.

cityHash64 only ever sees numbers, strings and arrays of them. How it treats anything else (NULL,
tuples in arrays, maps, UUIDs, dynamic types) has changed between versions.
"""

from collections.abc import Callable, Sequence

from migration_assets.clickhouse.types.changes import change_back
from migration_assets.clickhouse.types.layout import (
    cast,
    element_name,
    stored_integer,
    to_count,
    type_literal,
    underlying,
)
from migration_assets.clickhouse.types.parser import DataType, parse_type
from migration_assets.clickhouse.types.scalar_changes import Change
from migration_assets.clickhouse.types.states import state_terms

# Arbitrary. The second is odd, so no number of foreign rows adds up to zero.
_NULL = 0xB5AD4ECEDA1CE2A9
_FOREIGN = 0x9E3779B97F4A7C15

_HASHED_AS_THEY_ARE = ("String", "FixedString", "Float32", "Float64")

_TERMS = {
    "UUID": ("reinterpretAsUInt128({0})",),
    "IPv6": ("reinterpretAsFixedString({0})",),
    "BFloat16": ("toFloat32({0})",),
    "Nothing": ("0",),
    # The binary form of JSON lists paths in an order that depends on the part; its text does not.
    "JSON": ("toJSONString({0})", "mapValues(JSONAllPathsWithTypes({0}))"),
    "Dynamic": (
        "toString(dynamicType({0}))",
        (
            "if(position(toString(dynamicType({0})), 'JSON') > 0,"
            " formatRow('JSONCompactEachRow', {0}), formatRow('RowBinary', {0}))"
        ),
    ),
    "Object": ("toJSONString({0})",),
}
_ANY_OTHER_TYPE = ("formatRow('RowBinary', {0})",)


def row_digest(
    values: Sequence[tuple[str, str] | tuple[str, str, str]],
    terms_of: Callable[[str, DataType, int], list[str]] | None = None,
) -> str:
    """A UInt64 expression over `(expression, type)` pairs; a table's checksum is its sum.

    `(expression, source_type, stored_type)` hashes an expression of `stored_type` as the source
    would, and spoils the digest if it holds a value that `source_type` cannot.
    """
    terms, foreign = [], []
    for expression, data_type, *stored in values:
        original = change_back(expression, data_type, stored[0]) if stored else Change(expression)
        terms += (terms_of or _terms)(original.converted, parse_type(data_type), 0)
        if original.misfit:
            foreign.append(original.misfit)
    digest = _hash(terms)
    if foreign:
        digest += f" + ({' OR '.join(foreign)}) * {_FOREIGN}"
    return cast(digest, "UInt64")


def _hash(terms: list[str]) -> str:
    return f"cityHash64({', '.join(terms) or 0})"


def _terms(value: str, data_type: DataType, depth: int) -> list[str]:
    """Arguments for cityHash64 that together determine the value."""
    data_type = underlying(data_type)
    match data_type.name:
        case "Nullable":
            present = _hash(_terms(f"assumeNotNull({value})", data_type.children[0], depth))
            return [f"if(isNull({value}), {_NULL}, {present})"]
        case "Array":
            return [_array_term(value, data_type.children[0], depth)]
        case "Map":
            return [
                _array_term(f"mapKeys({value})", data_type.children[0], depth),
                _array_term(f"mapValues({value})", data_type.children[1], depth),
            ]
        case "Tuple":
            return [
                term
                for position, child in enumerate(data_type.children, 1)
                for term in _terms(f"tupleElement({value}, {position})", child, depth)
            ]
        case "Variant":
            return _variant_terms(value, data_type, depth)
        case "QBit":
            return [
                _array_term(
                    cast(value, f"Array({data_type.children[0]})"), data_type.children[0], depth
                )
            ]
        case "AggregateFunction":
            return state_terms(value, data_type, depth)
    return _scalar_terms(value, data_type)


def _scalar_terms(value: str, data_type: DataType) -> list[str]:
    if data_type.name in _HASHED_AS_THEY_ARE:
        return [value]
    if data_type.name in ("Time", "Time64"):
        return [to_count(value, data_type)]
    if stored_integer(data_type) and not data_type.name.startswith("Interval"):
        return [value]
    return [term.format(value) for term in _TERMS.get(data_type.name, _ANY_OTHER_TYPE)]


def _array_term(array: str, element_type: DataType, depth: int) -> str:
    element = element_name(depth)
    terms = _terms(element, element_type, depth + 1)
    return array if terms == [element] else f"arrayMap({element} -> {_hash(terms)}, {array})"


def _variant_terms(value: str, data_type: DataType, depth: int) -> list[str]:
    terms = [f"toInt8(variantType({value}))"]
    for member in data_type.children:
        # An absent member is NULL or empty, depending on its type and the server's version.
        held = f"assumeNotNull(variantElement({value}, {type_literal(member)}))"
        is_held = f"toString(variantType({value})) = {type_literal(member)}"
        terms.append(f"if({is_held}, {_hash(_terms(held, member, depth))}, 0)")
    return terms
