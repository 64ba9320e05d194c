"""Says how a column of any type travels in a staged file and comes back exactly."""

import re
from dataclasses import dataclass, replace

from migration_assets.clickhouse.types.changes import any_of
from migration_assets.clickhouse.types.parser import (
    ENUMS,
    FLOAT_BITS,
    INTEGER_BITS,
    DataType,
    cast,
    element_name,
    enum_codes,
    from_count,
    parse_type,
    scale,
    stored_integer,
    to_count,
    underlying,
    variant_member,
    widest_decimal,
    with_state_version,
)
from migration_assets.clickhouse.types.settings import check_format
from migration_assets.model.errors import MigrationError

VALUE = "$value"


@dataclass(frozen=True)
class WireColumn:
    """A column's type in a staged file, and SQL templates over `$value` to and from it."""

    wire_type: str
    encode: str = VALUE
    decode: str = VALUE


def wire_column(data_type: str, file_format: str) -> WireColumn:
    """Chooses how a format carries a type. Raises if it cannot carry every value exactly."""
    check_format(file_format)
    tree = parse_type(data_type)
    wire = _wire(tree, file_format, 0)
    if _is_plain(wire) and wire.wire_type == str(tree):
        return wire
    return WireColumn(
        wire.wire_type, _cast_once(wire.encode, wire.wire_type), _cast_once(wire.decode, tree)
    )


def _cast_once(template: str, data_type: DataType | str) -> str:
    return template if template == cast(VALUE, data_type) else cast(template, data_type)


def _is_plain(*wires: WireColumn) -> bool:
    return all(wire.encode == wire.decode == VALUE for wire in wires)


def _fill(template: str, value: str) -> str:
    return template.replace(VALUE, value)


def _holds_state(data_type: DataType) -> bool:
    if data_type.name == "JSON":
        return False
    return data_type.name == "AggregateFunction" or any(map(_holds_state, data_type.children))


def _wire(declared: DataType, file_format: str, depth: int) -> WireColumn:
    """The templates are exact up to wrappers and field names, which a final cast restores."""
    data_type = underlying(declared)
    if file_format == "Native" and not _holds_state(data_type):
        return WireColumn(str(declared))
    match data_type.name:
        case "AggregateFunction":
            return _state(with_state_version(data_type), file_format)
        case "Nullable":
            return _nullable(data_type.children[0], file_format, depth)
        case "Array":
            return _array(_wire(data_type.children[0], file_format, depth + 1), depth)
        case "Tuple":
            return _tuple(data_type, file_format, depth)
        case "Map":
            return _map(data_type, file_format, depth)
        case "Variant":
            return _variant(data_type, file_format, depth)
        case "QBit":
            array = DataType("Array", data_type.children)
            wire = _wire(array, file_format, depth)
            encode = _fill(wire.encode, cast(VALUE, array))
            return WireColumn(wire.wire_type, encode, cast(wire.decode, data_type))
    if scalar := _scalar_wire(data_type, file_format):
        return scalar
    raise MigrationError(
        f"{file_format} cannot carry {data_type} exactly: it has no form that keeps every"
        " value together with its type. Use the native route."
    )


def _state(data_type: DataType, file_format: str) -> WireColumn:
    """Bytes, even in Native: its files hold version 0 of a state, in which sumMap overflows."""
    serialized = cast(cast(VALUE, data_type), "String")
    if file_format == "Native":
        return WireColumn("String", serialized, cast(VALUE, data_type))
    return WireColumn("String", f"hex({serialized})", cast(f"unhex({VALUE})", data_type))


def _nullable(data_type: DataType, file_format: str, depth: int) -> WireColumn:
    inner = _wire(data_type, file_format, depth)
    if underlying(data_type).name == "Tuple":
        # Few readers and no old server have nullable tuples: this is an array of none or one.
        array = _array(_wire(data_type, file_format, depth + 1), depth)
        present = f"arrayResize([assumeNotNull({VALUE})], isNotNull({VALUE}))"
        decode = f"arrayElementOrNull({array.decode}, 1)"
        return WireColumn(array.wire_type, _fill(array.encode, present), decode)
    wire_type = f"Nullable({inner.wire_type})"
    if _is_plain(inner):
        return WireColumn(wire_type)
    if data_type.name in ENUMS:
        # Old servers look up the label of the invalid code that lies under a NULL.
        valid = f"ifNull({VALUE}, {cast(enum_codes(data_type)[0], data_type)})"
        encode = f"if(isNull({VALUE}), NULL, {_fill(inner.encode, valid)})"
        return WireColumn(wire_type, encode, cast(VALUE, f"Nullable({data_type})"))
    if inner == _by_cast(underlying(data_type), inner.wire_type):
        return _by_cast(DataType("Nullable", (underlying(data_type),)), wire_type)
    # Every decoder that is not a cast accepts zero, which stands in for NULL on the way.
    zero = "'0'" if inner.wire_type == "String" else cast("0", inner.wire_type)
    encode = _fill(inner.encode, f"assumeNotNull({VALUE})")
    decode = _fill(inner.decode, f"ifNull({VALUE}, {zero})")
    return WireColumn(
        wire_type, f"if(isNull({VALUE}), NULL, {encode})", f"if(isNull({VALUE}), NULL, {decode})"
    )


def _array(inner: WireColumn, depth: int) -> WireColumn:
    wire_type, element = f"Array({inner.wire_type})", element_name(depth)
    if _is_plain(inner):
        return WireColumn(wire_type)
    return WireColumn(
        wire_type,
        f"arrayMap({element} -> {_fill(inner.encode, element)}, {VALUE})",
        f"arrayMap({element} -> {_fill(inner.decode, element)}, {VALUE})",
    )


def _tuple(data_type: DataType, file_format: str, depth: int) -> WireColumn:
    if not data_type.children:
        return WireColumn("UInt8", "0", "tuple()")
    wires = [_wire(child, file_format, depth) for child in data_type.children]
    names = [child.field or "" for child in data_type.children]
    keeps_names = all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in names)
    fields = [
        f"{name} {wire.wire_type}" if keeps_names else wire.wire_type
        for name, wire in zip(names, wires, strict=True)
    ]
    wire_type = f"Tuple({', '.join(fields)})"
    if _is_plain(*wires):
        return WireColumn(wire_type)

    elements = [(wire, f"tupleElement({VALUE}, {n})") for n, wire in enumerate(wires, 1)]
    encoded = ", ".join(_fill(wire.encode, element) for wire, element in elements)
    decoded = ", ".join(_fill(wire.decode, element) for wire, element in elements)
    return WireColumn(wire_type, f"tuple({encoded})", f"tuple({decoded})")


def _map(data_type: DataType, file_format: str, depth: int) -> WireColumn:
    key, value = (_wire(child, file_format, depth + 1) for child in data_type.children)
    if file_format == "Parquet" and _is_plain(key, value):
        return WireColumn(f"Map({key.wire_type}, {value.wire_type})")
    # Pairs, because a JSON object has only text keys and most readers drop repeated ones.
    fields = (
        replace(data_type.children[0], field="key"),
        replace(data_type.children[1], field="value"),
    )
    pairs = _wire(DataType("Array", (DataType("Tuple", fields),)), file_format, depth)
    unnamed = DataType("Array", (DataType("Tuple", data_type.children),))
    return WireColumn(
        pairs.wire_type, _fill(pairs.encode, cast(VALUE, unnamed)), cast(pairs.decode, data_type)
    )


def _variant(data_type: DataType, file_format: str, depth: int) -> WireColumn:
    """A tuple with an array for each member type. At most one of them has an element."""
    wire_types, encoders, decoders = [], [], []
    for position, member in enumerate(data_type.children, 1):
        inner = _wire(member, file_format, depth + 1)
        is_held, held = variant_member(VALUE, member)
        # Cast straight to the whole type, a string may be parsed as another member.
        alone = cast(cast(inner.decode, member), f"Variant({member})")
        array = _array(replace(inner, decode=cast(alone, data_type)), depth)
        wire_types.append(array.wire_type)
        encoders.append(_fill(array.encode, f"arrayResize([{held}], {is_held})"))
        decoders.append(_fill(array.decode, f"tupleElement({VALUE}, {position})"))
    return WireColumn(
        f"Tuple({', '.join(wire_types)})",
        f"tuple({', '.join(encoders)})",
        f"arrayElement(arrayConcat({', '.join(decoders)}), 1)",
    )


def _by_cast(data_type: DataType, wire_type: str) -> WireColumn:
    if wire_type == str(data_type):
        return WireColumn(wire_type)
    return WireColumn(wire_type, cast(VALUE, wire_type), cast(VALUE, data_type))


def _scalar_wire(data_type: DataType, file_format: str) -> WireColumn | None:
    """Returns None for a type with no exact form in Parquet or JSONEachRow."""
    name, integer = data_type.name, stored_integer(data_type)
    if name in ("String", "FixedString", "Bool") or INTEGER_BITS.get(name, 128) <= 64:
        return WireColumn(str(data_type))
    if name in INTEGER_BITS or name in ("UUID", "IPv4", "IPv6", *ENUMS):
        return _by_cast(data_type, "String")
    if name.startswith(("Time", "Interval")) and integer:
        return _as_count(data_type)
    if name == "Decimal":
        if INTEGER_BITS[str(integer)] > 256:
            return _by_cast(data_type, "String")
        # A column can hold more digits than it declares, and readers refuse those.
        return _by_cast(data_type, str(widest_decimal(data_type)))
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
            return _by_cast(data_type, "Float32")
        case "Date":
            return _by_cast(data_type, "Date32")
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
        f"if({_in_old_calendar(VALUE, data_type)}, {text}, toString({count}))",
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


# The years 1900 to 2299, which are all that old servers can print and parse.
_OLD_CALENDAR_DAYS = range(-25567, 120530)


def outside_old_calendar(expression: str, data_type: str) -> str | None:
    """Builds a test for a date before 1900 or after 2299. None if the type cannot hold one."""
    return _outside(f"({expression})", parse_type(data_type), 0)


def _in_old_calendar(value: str, data_type: DataType) -> str:
    per_day = 1 if data_type.name == "Date32" else 86400 * 10 ** scale(data_type)
    # Nanoseconds end in 2262, and parsers refuse their last seconds.
    last = min(_OLD_CALENDAR_DAYS.stop * per_day - 1, 9_223_372_035 * 10**9)
    return f"({to_count(value, data_type)} BETWEEN {_OLD_CALENDAR_DAYS.start * per_day} AND {last})"


def _outside(value: str, data_type: DataType, depth: int) -> str | None:
    data_type = underlying(data_type)
    match data_type.name:
        case "Date32" | "DateTime64":
            return f"(NOT {_in_old_calendar(value, data_type)})"
        case "Nullable":
            inner = _outside(f"assumeNotNull({value})", data_type.children[0], depth)
            return inner and f"(isNotNull({value}) AND {inner})"
        case "Array":
            element = element_name(depth)
            inner = _outside(element, data_type.children[0], depth + 1)
            return inner and f"arrayExists({element} -> {inner}, {value})"
        case "Map":
            keys, values = (DataType("Array", (child,)) for child in data_type.children)
            return any_of(
                _outside(f"mapKeys({value})", keys, depth),
                _outside(f"mapValues({value})", values, depth),
            )
        case "Tuple":
            fields = enumerate(data_type.children, 1)
            return any_of(*(_outside(f"tupleElement({value}, {i})", f, depth) for i, f in fields))
    return None
