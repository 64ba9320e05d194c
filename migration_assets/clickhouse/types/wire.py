"""How a column of any type travels in a staged file and comes back exactly."""

import re
from dataclasses import replace

from migration_assets.clickhouse.types.layout import (
    ENUMS,
    cast,
    element_name,
    enum_codes,
    type_literal,
    underlying,
    with_state_version,
)
from migration_assets.clickhouse.types.parser import DataType, parse_type
from migration_assets.clickhouse.types.settings import check_format
from migration_assets.clickhouse.types.wire_scalars import VALUE, WireColumn, by_cast, scalar_wire
from migration_assets.model.errors import MigrationError

__all__ = ["WireColumn", "wire_column"]


def wire_column(data_type: str, file_format: str) -> WireColumn:
    """Raises MigrationError if the format cannot carry every value of the type."""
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
    if scalar := scalar_wire(data_type, file_format):
        return scalar
    raise _refusal(data_type, file_format)


def _refusal(data_type: DataType, file_format: str) -> MigrationError:
    return MigrationError(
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
        return WireColumn(
            array.wire_type,
            _fill(array.encode, present),
            f"arrayElementOrNull({array.decode}, 1)",
        )
    wire_type = f"Nullable({inner.wire_type})"
    if _is_plain(inner):
        return WireColumn(wire_type)
    if data_type.name in ENUMS:
        # Old servers look up the label of the invalid code that lies under a NULL.
        valid = f"ifNull({VALUE}, {cast(enum_codes(data_type)[0], data_type)})"
        encode = f"if(isNull({VALUE}), NULL, {_fill(inner.encode, valid)})"
        return WireColumn(wire_type, encode, cast(VALUE, f"Nullable({data_type})"))
    if inner == by_cast(underlying(data_type), inner.wire_type):
        return by_cast(DataType("Nullable", (underlying(data_type),)), wire_type)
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

    def each_field(templates: list[str]) -> str:
        filled = (
            _fill(template, f"tupleElement({VALUE}, {position})")
            for position, template in enumerate(templates, 1)
        )
        return f"tuple({', '.join(filled)})"

    return WireColumn(
        wire_type,
        each_field([wire.encode for wire in wires]),
        each_field([wire.decode for wire in wires]),
    )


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
        held = f"assumeNotNull(variantElement({VALUE}, {type_literal(member)}))"
        is_held = f"toString(variantType({VALUE})) = {type_literal(member)}"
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
