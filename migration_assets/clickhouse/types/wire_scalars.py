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


def by_cast(data_type: DataType, wire_type: str) -> WireColumn:
    if wire_type == str(data_type):
        return WireColumn(wire_type)
    return WireColumn(wire_type, cast(VALUE, wire_type), cast(VALUE, data_type))


def scalar_wire(data_type: DataType, file_format: str) -> WireColumn | None:
    """None for a type with no exact form in Parquet or JSONEachRow."""
    name, integer = data_type.name, stored_integer(data_type)
    if name in ("String", "FixedString", "Bool") or INTEGER_BITS.get(name, 128) <= 64:
        return WireColumn(str(data_type))
    if name in INTEGER_BITS or name in ("UUID", "IPv4", "IPv6", *ENUMS):
        return by_cast(data_type, "String")
    if name.startswith(("Time", "Interval")) and integer:
        return _as_count(data_type)
    if name == "Decimal":
        if INTEGER_BITS[str(integer)] > 256:
            return by_cast(data_type, "String")
        # A column can hold more digits than it declares, and readers refuse those.
        return by_cast(data_type, str(widest_decimal(data_type)))
    return _in_parquet(data_type) if file_format == "Parquet" else _in_json(data_type)


def _as_count(data_type: DataType) -> WireColumn:
    return WireColumn(
        str(stored_integer(data_type)), to_count(VALUE, data_type), from_count(VALUE, data_type)
    )


def _in_parquet(data_type: DataType) -> WireColumn | None:
    match data_type.name:
        case "Float32" | "Float64" | "Date32":
            return WireColumn(data_type.name)
        case "BFloat16":
            return by_cast(data_type, "Float32")
        case "Date":
            return by_cast(data_type, "Date32")
        case "DateTime" | "DateTime64":
            # Parquet's nanoseconds end in 2262, and 24.8 marks them as text, which 26 refuses.
            if scale(data_type) > 6:
                return _as_count(data_type)
            digits = 3 if scale(data_type) <= 3 else 6
            wire = DataType("DateTime64", (str(digits), "'UTC'"))
            factor = 10 ** (digits - scale(data_type))
            return WireColumn(
                str(wire),
                from_count(f"{to_count(VALUE, data_type)} * {factor}", wire),
                from_count(f"intDiv({to_count(VALUE, wire)}, {factor})", data_type),
            )
    return None


def _in_json(data_type: DataType) -> WireColumn | None:
    match data_type.name:
        case "Date":
            return WireColumn("Date")
        case "DateTime":
            wire, count = DataType("DateTime", ("'UTC'",)), to_count(VALUE, data_type)
            return WireColumn(str(wire), from_count(count, wire), from_count(count, data_type))
        case "Date32":
            return _as_calendar_text(data_type, f"toString({VALUE})", "toDate32({})")
        case "DateTime64":
            text = f"concat(replaceOne(toString({VALUE}, 'UTC'), ' ', 'T'), 'Z')"
            parse = f"toDateTime64(replaceOne({{}}, 'Z', ''), {scale(data_type)}, 'UTC')"
            return _as_calendar_text(data_type, text, parse)
    return _as_float_text(data_type) if data_type.name in FLOAT_BITS else None


def _as_calendar_text(data_type: DataType, text: str, parse: str) -> WireColumn:
    """ISO text in UTC; in years that old servers cannot parse, the stored count as digits."""
    count = to_count(VALUE, data_type)
    is_text = f"position({VALUE}, '-', 2) > 0"
    # Both branches may be evaluated for every row, so each gets an input that it can parse.
    parsed = to_count(parse.format(f"if({is_text}, {VALUE}, '1970-01-01')"), data_type)
    return WireColumn(
        "String",
        f"if({in_old_calendar(VALUE, data_type)}, {text}, toString({count}))",
        from_count(f"if({is_text}, {parsed}, toInt64(if({is_text}, '0', {VALUE})))", data_type),
    )


def _as_float_text(data_type: DataType) -> WireColumn:
    """Text, because old servers round JSON numbers. A NaN keeps its bits: `nan:<integer>`."""
    bits = max(FLOAT_BITS[data_type.name], 32)
    number, is_nan = f"toFloat{bits}({VALUE})", f"startsWith({VALUE}, 'nan:')"
    nan_text = f"concat('nan:', toString(reinterpretAsUInt{bits}({number})))"
    nan = f"reinterpretAsFloat{bits}(toUInt{bits}(if({is_nan}, substring({VALUE}, 5), '0')))"
    return WireColumn(
        "String",
        f"if(isNaN({number}), {nan_text}, toString({number}))",
        cast(f"if({is_nan}, {nan}, toFloat{bits}(if({is_nan}, '0', {VALUE})))", data_type),
    )
