"""What to hash of an aggregate function's state.

The bytes of a state say the most, but sets are written in the order of their hash table, which a
reload or a merge changes. The final value is stable, but forgets what was counted.
"""

import re

from migration_assets.clickhouse.types.layout import (
    FLOAT_BITS,
    INTEGER_BITS,
    cast,
    element_name,
    stored_integer,
    underlying,
    with_state_version,
)
from migration_assets.clickhouse.types.parser import DataType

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


def state_terms(state: str, data_type: DataType, depth: int) -> list[str]:
    """Arguments for cityHash64."""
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
    """Whether the type holds a state of which `state_terms` tells only which bytes it has."""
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
    """-If and -Array choose what goes into a state and leave its form alone."""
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
    first = arguments[0]
    first = underlying(first.children[0]) if first.name == "Nullable" else first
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
