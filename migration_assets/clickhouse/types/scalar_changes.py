"""Changes between two types of single values."""

import math
from dataclasses import dataclass
from fractions import Fraction

from migration_assets.clickhouse.types.layout import (
    ENUMS,
    FLOAT_BITS,
    INTEGER_BITS,
    cast,
    enum_codes,
    enum_labels,
    from_count,
    scale,
    stored_integer,
    to_count,
)
from migration_assets.clickhouse.types.parser import DataType

# Types that count the same thing, in units of 10^-scale.
_MEASURES = {
    **dict.fromkeys((*INTEGER_BITS, "Bool", "Decimal"), "number"),
    **dict.fromkeys(("Date", "Date32"), "days"),
    **dict.fromkeys(("DateTime", "DateTime64"), "instant"),
    **dict.fromkeys(("Time", "Time64"), "duration"),
}

# Whole units, where a type means less than its storage holds: years 0 to 9999, and 999 hours.
_MEANINGFUL = {
    "Bool": range(2),
    "Date32": range(-719528, 2932897),
    "DateTime64": range(-719528 * 86400, 2932897 * 86400),
    "Time": range(-3599999, 3600000),
    "Time64": range(-3600000, 3600000),
}

_SIGNIFICAND_BITS = {"BFloat16": 8, "Float32": 24, "Float64": 53}
_HAS_ONE_TEXT = (*INTEGER_BITS, "UUID", "IPv4", "IPv6")


@dataclass(frozen=True)
class Change:
    """Two expressions that never throw."""

    converted: str
    """The value in the new type; anything at all for a misfit."""
    misfit: str | None = None
    """None when every value fits."""


def any_of(*conditions: str | None) -> str | None:
    present = [condition for condition in conditions if condition]
    return f"({' OR '.join(present)})" if present else None


def scalar_change(value: str, source: DataType, target: DataType) -> Change | None:
    """None if the types do not hold the same kind of thing."""
    if source.name in _MEASURES and _MEASURES[source.name] == _MEASURES.get(target.name):
        return _between_counts(value, source, target)
    if source.name in FLOAT_BITS or target.name in FLOAT_BITS:
        return _with_floats(value, source, target)
    if target.name in ENUMS and source.name in ("String", *ENUMS):
        return _to_enum(value, source, target)
    if target.name == "FixedString" and source.name in ("String", "FixedString"):
        return _to_fixed_string(value, source, target)
    if target.name == "String" and source.name == "FixedString":
        return Change(f"unhex(hex({value}))")  # CAST would drop trailing zero bytes.
    if target.name == "String" and source.name in ENUMS:
        return Change(_label(value, source))
    if target.name == "String" and source.name in _HAS_ONE_TEXT:
        return Change(f"toString({value})")
    if source.name == "String" and target.name in _HAS_ONE_TEXT:
        parsed = f"to{target.name}OrZero({value})"
        return Change(parsed, f"toString({parsed}) != {value}")
    return None


def _counts(data_type: DataType) -> tuple[int, int]:
    """The least and greatest stored integer."""
    integer = str(stored_integer(data_type))
    bits = INTEGER_BITS[integer]
    low = 0 if integer.startswith("U") else -(2 ** (bits - 1))
    high = low + 2**bits - 1
    if data_type.name == "Decimal":
        most = 10 ** int(data_type.parameters[0]) - 1
        return max(low, -most), min(high, most)
    if whole := _MEANINGFUL.get(data_type.name):
        unit = 10 ** scale(data_type)
        return max(low, whole.start * unit), min(high, whole.stop * unit - 1)
    return low, high


def _integer(number: int, data_type: DataType) -> str:
    # A bare literal beyond 64 bits would be read as a float.
    return f"to{stored_integer(data_type)}('{number}')"


def _between_counts(value: str, source: DataType, target: DataType) -> Change:
    count = to_count(value, source)
    factor = Fraction(10) ** (scale(target) - scale(source))
    (low, high), (target_low, target_high) = _counts(source), _counts(target)
    least, most = math.ceil(target_low / factor), math.floor(target_high / factor)
    divisor = _integer(factor.denominator, source)
    misfit = any_of(
        f"{count} < {_integer(least, source)}" if least > low else None,
        f"{count} > {_integer(most, source)}" if most < high else None,
        f"{count} % {divisor} != 0" if factor < 1 else None,
    )
    if factor < 1:
        count = f"intDiv({count}, {divisor})"
    elif factor > 1:
        count = f"to{stored_integer(target)}({count}) * {_integer(factor.numerator, target)}"
    return Change(from_count(count, target), misfit)


def _with_floats(value: str, source: DataType, target: DataType) -> Change | None:
    converted = cast(value, target)
    if source.name in FLOAT_BITS and target.name in FLOAT_BITS:
        if FLOAT_BITS[source.name] < FLOAT_BITS[target.name]:
            return Change(converted)
        before, after = (f"reinterpretAsUInt64(toFloat64({each}))" for each in (value, converted))
        return Change(converted, f"{before} != {after}")
    if source.name in INTEGER_BITS:
        if INTEGER_BITS[source.name] <= _SIGNIFICAND_BITS[target.name]:
            return Change(converted)
        back = _float_to_integer(converted, source)
        return Change(converted, any_of(back.misfit, f"{back.converted} != {value}"))
    return _float_to_integer(value, target) if target.name in INTEGER_BITS else None


def _float_to_integer(value: str, target: DataType) -> Change:
    number, (low, high) = f"toFloat64({value})", _counts(target)
    # Both bounds are powers of two, so exact as floats. NaN fails every comparison.
    in_range = f"{number} >= {float(low)} AND {number} < {float(high + 1)}"
    not_minus_zero = f"reinterpretAsUInt64({number}) != {2**63}"
    fits = f"({in_range} AND trunc({number}) = {number} AND {not_minus_zero})"
    return Change(cast(f"if({fits}, {number}, 0)", target), f"(NOT {fits})")


def _codes(data_type: DataType) -> str:
    return f"[{', '.join(enum_codes(data_type))}]"


def _labels(data_type: DataType) -> str:
    return f"[{', '.join(enum_labels(data_type))}]"


def _label(value: str, data_type: DataType) -> str:
    # toString throws on the code that lies under a NULL.
    codes = cast(_codes(data_type), "Array(Int16)")
    return f"transform(toInt16({value}), {codes}, {_labels(data_type)}, '')"


def _to_enum(value: str, source: DataType, target: DataType) -> Change:
    label = _label(value, source) if source.name in ENUMS else value
    position = f"indexOf({_labels(target)}, {label})"
    converted = cast(f"arrayElement({_codes(target)}, greatest({position}, 1))", target)
    if source.name in ENUMS and set(enum_labels(source)) <= set(enum_labels(target)):
        return Change(converted)
    return Change(converted, f"{position} = 0")


def _to_fixed_string(value: str, source: DataType, target: DataType) -> Change:
    size = int(target.parameters[0])
    text = cast(value, "String")  # Without a FixedString's padding.
    converted = f"toFixedString(substring({text}, 1, {size}), {size})"
    if source.name == "String":
        return Change(converted, f"length({value}) != {size}")
    fits = int(source.parameters[0]) <= size
    return Change(converted, None if fits else f"length({text}) > {size}")
