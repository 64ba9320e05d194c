"""The row hash between two ClickHouse servers: the fastest, and the only one for every type.

cityHash64 only ever sees numbers, strings and arrays of them. How it treats anything else (NULL,
tuples in arrays, maps, UUIDs, dynamic types) has changed between versions.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial

from migration_assets.clickhouse.types.changes import Change, change_back
from migration_assets.clickhouse.types.parser import (
    FLOAT_BITS,
    INTEGER_BITS,
    DataType,
    cast,
    element_name,
    non_null,
    parse_type,
    stored_integer,
    to_count,
    underlying,
    variant_member,
    with_state_version,
)

SCHEME = "clickhouse-1"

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


def row_hash(
    values: Sequence[tuple[str, str] | tuple[str, str, str]],
    terms_of: Callable[[str, DataType, int], list[str]] | None = None,
) -> str:
    """Builds the UInt64 hash of a row from `(expression, type)` pairs.

    `(expression, source_type, stored_type)` hashes an expression of `stored_type` as the source
    would, and spoils the hash if it holds a value that `source_type` cannot.
    """
    terms, foreign = [], []
    for expression, data_type, *stored in values:
        original = change_back(expression, data_type, stored[0]) if stored else Change(expression)
        terms += (terms_of or _terms)(original.converted, parse_type(data_type), 0)
        if original.error:
            foreign.append(original.error)
    hashed = _hash(terms)
    if foreign:
        hashed += f" + ({' OR '.join(foreign)}) * {_FOREIGN}"
    return cast(hashed, "UInt64")


def _hash(terms: list[str]) -> str:
    return f"cityHash64({', '.join(terms) or 0})"


def _terms(value: str, data_type: DataType, depth: int) -> list[str]:
    """Returns arguments for cityHash64 that together determine the value."""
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
            element_type = data_type.children[0]
            return [_array_term(cast(value, f"Array({element_type})"), element_type, depth)]
        case "AggregateFunction":
            return _state_terms(value, data_type, depth)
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
        is_held, held = variant_member(value, member)
        terms.append(f"if({is_held}, {_hash(_terms(held, member, depth))}, 0)")
    return terms


# Aggregate states. Their bytes say the most, but sets are written in the order of their hash table,
# which a reload or a merge changes. The final value is stable, but forgets what was counted.

# A fixed sequence of fields.
_CANONICAL = re.compile(
    r"count|sum(WithOverflow|Kahan|Count)?|avg(Weighted)?|min|max|any(Last)?|arg(And)?M(in|ax)"
    r"|groupBit(And|Or|Xor)|(var|stddev|covar|skew|kurt)(Pop|Samp)(Stable)?|corr(Stable)?"
)

# A header, then members of this many bytes in any order. None: as wide as the argument.
_MEMBER_BYTES = {
    "uniq": 4,
    "uniqCombined": 4,
    "uniqCombined64": 8,
    "uniqExact": None,
    "uniqHLL12": None,
    "uniqUpTo": None,
    "quantile": None,
    "quantileExact": None,
    "quantileExactLow": None,
    "quantileExactHigh": None,
    "quantileExactInclusive": None,
    "quantileExactExclusive": None,
    "quantileTiming": 2,
}

# The final value is an array with all that the state holds.
_COLLECTIONS = ("groupArray", "groupUniqArray", "groupArrayIntersect")

_BITMAPS = ("groupBitmap", "groupBitmapAnd", "groupBitmapOr", "groupBitmapXor")

# The final value is sorted, and says which result belongs to which key.
_KEYED = re.compile(
    rf"({_CANONICAL.pattern}|uniq|uniqExact)"
    r"(Map(pedArrays|Filtered)?(WithOverflow)?|ForEach|Resample|OrNull|OrDefault)+"
)


def _state_terms(state: str, data_type: DataType, depth: int) -> list[str]:
    """Returns arguments for cityHash64 that no reload or merge of the state changes."""
    function, arguments = _without_input_combinators(data_type)
    # Version 0 is the one that every server can write.
    serialized = cast(cast(state, with_state_version(data_type, "0")), "String")
    final = f"finalizeAggregation({state})"
    if _CANONICAL.fullmatch(function):
        return [serialized]
    if function in _BITMAPS and (member_type := _bitmap_member(arguments[0])):
        # bitmapToArray takes only a plain groupBitmap.
        bitmap = cast(serialized, f"AggregateFunction(groupBitmap, {member_type})")
        return [f"arraySort(bitmapToArray({bitmap}))"]
    if function in _COLLECTIONS:
        member = element_name(depth)
        return [f"arraySort(arrayMap({member} -> formatRow('RowBinary', {member}), {final}))"]
    if function in _MEMBER_BYTES:
        width = _MEMBER_BYTES[function] or _argument_bytes(function, arguments)
        return [_pieces_in_any_order(serialized, width)]
    if function.startswith(("topK", "approx_top")):
        # Only old servers write a table of zeros after an empty list of counters.
        serialized = f"if(startsWith({serialized}, char(0)), '', {serialized})"
    if _KEYED.fullmatch(function):
        return [f"formatRow('RowBinary', {final})", _pieces_in_any_order(serialized, 1)]
    # The final values of the rest may throw (tests), or depend on the order of ties (topK).
    return [_pieces_in_any_order(serialized, 1)]


def ignores_byte_order(data_type: DataType) -> bool:
    """Returns whether the type holds a state whose bytes the row hash takes in any order."""
    if data_type.name != "AggregateFunction":
        return any(map(ignores_byte_order, data_type.children))
    function, arguments = _without_input_combinators(data_type)
    return not (
        _CANONICAL.fullmatch(function)
        or (function in _BITMAPS and _bitmap_member(arguments[0]))
        or function in (*_COLLECTIONS, *_MEMBER_BYTES)
        or _KEYED.fullmatch(function)
    )


def _bitmap_member(argument: DataType) -> str | None:
    if argument.name == "AggregateFunction":
        return _bitmap_member(argument.children[0])
    return argument.name if argument.name in INTEGER_BITS else None


def _without_input_combinators(data_type: DataType) -> tuple[str, list[DataType]]:
    """Strips -If and -Array, which choose what goes into a state and leave its form alone."""
    function = data_type.parameters[-1].partition("(")[0].replace("quantiles", "quantile")
    arguments = [underlying(each) for each in data_type.children]
    while function not in _COLLECTIONS:
        if function.endswith("If"):
            function, arguments = function.removesuffix("If"), arguments[:-1]
        elif function.endswith("Array") and all(each.name == "Array" for each in arguments):
            function = function.removesuffix("Array")
            arguments = [underlying(each.children[0]) for each in arguments]
        else:
            break
    return function, arguments


def _argument_bytes(function: str, arguments: list[DataType]) -> int:
    first = non_null(arguments[0])
    bits = FLOAT_BITS.get(first.name) or INTEGER_BITS.get(stored_integer(first) or "")
    if not function.startswith("uniq"):
        return (bits or 8) // 8
    hash_bytes = 16 if function == "uniqExact" else 8
    if not bits or len(arguments) > 1 or first.name in ("Decimal", "DateTime64"):
        return hash_bytes
    return bits // 8 if function == "uniqExact" else min(bits // 8, hash_bytes)


def _pieces_in_any_order(serialized: str, width: int) -> str:
    # Cut from the end, because the header's length varies.
    pieces = f"extractAll(hex(reverse({serialized})), '.{{1,{2 * width}}}')"
    if width == 1:
        pieces = f"splitByString('', {serialized})"
    return f"arraySum(_piece -> cityHash64(_piece), {pieces})"


def _strict_row_hash(values: Sequence[tuple[str, str, str]], *, final: bool) -> str:
    """Adds the exact bytes, or the final values, of the states that `ignores_byte_order`."""
    terms = [row_hash(values)]
    for value, data_type, _ in values:
        if ignores_byte_order(kind := parse_type(data_type)):
            # A state inside a collection cannot be finalized.
            is_final = final and kind.name == "AggregateFunction"
            shown = f"finalizeAggregation({value})" if is_final else value
            terms.append(f"formatRow('RowBinary', {shown})")
    return _hash(terms)


# Agreement under either is enough. Never stored, since a merge may reorder a correct copy's bytes.
STATE_HASHES: dict[str, Callable[[Sequence[tuple[str, str, str]]], str]] = {
    "state-bytes": partial(_strict_row_hash, final=False),
    "state-results": partial(_strict_row_hash, final=True),
}
