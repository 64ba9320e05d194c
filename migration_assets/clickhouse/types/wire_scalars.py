"""How single values travel in the formats that cannot hold every type."""

from dataclasses import dataclass

from migration_assets.clickhouse.types.layout import (
    ENUMS,
    FLOAT_BITS,
    INTEGER_BITS,
    cast,
    from_count,
    scale,
    stored_integer,
    to_count,
    widest_decimal,
)
from migration_assets.clickhouse.types.old_calendar import in_old_calendar
from migration_assets.clickhouse.types.parser import DataType

VALUE = "$value"


@dataclass(frozen=True)
class WireColumn:
    """A column's type in a staged file, and SQL templates over `$value` to and from it."""

    wire_type: str
    encode: str = VALUE
    decode: str = VALUE


def by_cast(type: DataType, wire_type: str) -> WireColumn:
    if wire_type == str(type):
        return WireColumn(wire_type)
    return WireColumn(wire_type, cast(VALUE, wire_type), cast(VALUE, type))


def scalar_wire(type: DataType, format: str) -> WireColumn | None:
    """None for a type with no exact form in Parquet or JSONEachRow."""
    name, integer = type.name, stored_integer(type)
    if name in ("String", "FixedString", "Bool") or INTEGER_BITS.get(name, 128) <= 64:
        return WireColumn(str(type))
    if name in INTEGER_BITS or name in ("UUID", "IPv4", "IPv6", *ENUMS):
        return by_cast(type, "String")
    if name.startswith(("Time", "Interval")) and integer:
        return _as_count(type)
    if name == "Decimal":
        if INTEGER_BITS[str(integer)] > 256:
            return by_cast(type, "String")
        # A column can hold more digits than it declares, and readers refuse those.
        return by_cast(type, str(widest_decimal(type)))
    return _in_parquet(type) if format == "Parquet" else _in_json(type)


def _as_count(type: DataType) -> WireColumn:
    return WireColumn(str(stored_integer(type)), to_count(VALUE, type), from_count(VALUE, type))


def _in_parquet(type: DataType) -> WireColumn | None:
    match type.name:
        case "Float32" | "Float64" | "Date32":
            return WireColumn(type.name)
        case "BFloat16":
            return by_cast(type, "Float32")
        case "Date":
            return by_cast(type, "Date32")
        case "DateTime" | "DateTime64":
            # Parquet's nanoseconds end in 2262, and 24.8 marks them as text, which 26 refuses.
            if scale(type) > 6:
                return _as_count(type)
            digits = 3 if scale(type) <= 3 else 6
            wire = DataType("DateTime64", (str(digits), "'UTC'"))
            factor = 10 ** (digits - scale(type))
            return WireColumn(
                str(wire),
                from_count(f"{to_count(VALUE, type)} * {factor}", wire),
                from_count(f"intDiv({to_count(VALUE, wire)}, {factor})", type),
            )
    return None


def _in_json(type: DataType) -> WireColumn | None:
    match type.name:
        case "Date":
            return WireColumn("Date")
        case "DateTime":
            wire, count = DataType("DateTime", ("'UTC'",)), to_count(VALUE, type)
            return WireColumn(str(wire), from_count(count, wire), from_count(count, type))
        case "Date32":
            return _as_calendar_text(type, f"toString({VALUE})", "toDate32({})")
        case "DateTime64":
            text = f"concat(replaceOne(toString({VALUE}, 'UTC'), ' ', 'T'), 'Z')"
            parse = f"toDateTime64(replaceOne({{}}, 'Z', ''), {scale(type)}, 'UTC')"
            return _as_calendar_text(type, text, parse)
    return _as_float_text(type) if type.name in FLOAT_BITS else None


def _as_calendar_text(type: DataType, text: str, parse: str) -> WireColumn:
    """ISO text in UTC; in years that old servers cannot parse, the stored count as digits."""
    count = to_count(VALUE, type)
    is_text = f"position({VALUE}, '-', 2) > 0"
    # Both branches may be evaluated for every row, so each gets an input that it can parse.
    parsed = to_count(parse.format(f"if({is_text}, {VALUE}, '1970-01-01')"), type)
    return WireColumn(
        "String",
        f"if({in_old_calendar(VALUE, type)}, {text}, toString({count}))",
        from_count(f"if({is_text}, {parsed}, toInt64(if({is_text}, '0', {VALUE})))", type),
    )


def _as_float_text(type: DataType) -> WireColumn:
    """Text, because old servers round JSON numbers. A NaN keeps its bits: `nan:<integer>`."""
    bits = max(FLOAT_BITS[type.name], 32)
    number, is_nan = f"toFloat{bits}({VALUE})", f"startsWith({VALUE}, 'nan:')"
    nan_text = f"concat('nan:', toString(reinterpretAsUInt{bits}({number})))"
    nan = f"reinterpretAsFloat{bits}(toUInt{bits}(if({is_nan}, substring({VALUE}, 5), '0')))"
    return WireColumn(
        "String",
        f"if(isNaN({number}), {nan_text}, toString({number}))",
        cast(f"if({is_nan}, {nan}, toFloat{bits}(if({is_nan}, '0', {VALUE})))", type),
    )
