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


def wire_column(type: str, format: str) -> WireColumn:
    """Raises MigrationError if the format cannot carry every value of the type."""
    check_format(format)
    tree = parse_type(type)
    wire = _wire(tree, format, 0)
    if _is_plain(wire) and wire.wire_type == str(tree):
        return wire
    return WireColumn(
        wire.wire_type, _cast_once(wire.encode, wire.wire_type), _cast_once(wire.decode, tree)
    )


def _cast_once(template: str, type: DataType | str) -> str:
    return template if template == cast(VALUE, type) else cast(template, type)


def _is_plain(*wires: WireColumn) -> bool:
    return all(wire.encode == wire.decode == VALUE for wire in wires)


def _fill(template: str, value: str) -> str:
    return template.replace(VALUE, value)


def _holds_state(type: DataType) -> bool:
    return type.name == "AggregateFunction" or any(map(_holds_state, type.children))


def _wire(declared: DataType, format: str, depth: int) -> WireColumn:
    """The templates are exact up to wrappers and field names, which a final cast restores."""
    type = underlying(declared)
    if format == "Native" and not _holds_state(type):
        return WireColumn(str(declared))
    match type.name:
        case "AggregateFunction":
            return _state(with_state_version(type), format)
        case "Nullable":
            return _nullable(type.children[0], format, depth)
        case "Array":
            return _array(_wire(type.children[0], format, depth + 1), depth)
        case "Tuple":
            return _tuple(type, format, depth)
        case "Map":
            return _map(type, format, depth)
        case "Variant":
            return _variant(type, format, depth)
        case "QBit":
            array = DataType("Array", type.children)
            wire = _wire(array, format, depth)
            encode = _fill(wire.encode, cast(VALUE, array))
            return WireColumn(wire.wire_type, encode, cast(wire.decode, type))
    if scalar := scalar_wire(type, format):
        return scalar
    raise _refusal(type, format)


def _refusal(type: DataType, format: str) -> MigrationError:
    return MigrationError(
        f"{format} cannot carry {type} exactly: it has no form that keeps both the type and the"
        " value of everything such a column may hold. Use the native route."
    )


def _state(type: DataType, format: str) -> WireColumn:
    """Bytes, even in Native: its files hold version 0 of a state, in which sumMap overflows."""
    serialized = cast(cast(VALUE, type), "String")
    if format == "Native":
        return WireColumn("String", serialized, cast(VALUE, type))
    return WireColumn("String", f"hex({serialized})", cast(f"unhex({VALUE})", type))


def _nullable(type: DataType, format: str, depth: int) -> WireColumn:
    inner = _wire(type, format, depth)
    if underlying(type).name == "Tuple":
        # Few readers and no old server have nullable tuples: this is an array of none or one.
        array = _array(_wire(type, format, depth + 1), depth)
        present = f"arrayResize([assumeNotNull({VALUE})], isNotNull({VALUE}))"
        return WireColumn(
            array.wire_type,
            _fill(array.encode, present),
            f"arrayElementOrNull({array.decode}, 1)",
        )
    wire_type = f"Nullable({inner.wire_type})"
    if _is_plain(inner):
        return WireColumn(wire_type)
    if type.name in ENUMS:
        # Old servers look up the label of the invalid code that lies under a NULL.
        valid = f"ifNull({VALUE}, {cast(enum_codes(type)[0], type)})"
        encode = f"if(isNull({VALUE}), NULL, {_fill(inner.encode, valid)})"
        return WireColumn(wire_type, encode, cast(VALUE, f"Nullable({type})"))
    if inner == by_cast(underlying(type), inner.wire_type):
        return by_cast(DataType("Nullable", (underlying(type),)), wire_type)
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


def _tuple(type: DataType, format: str, depth: int) -> WireColumn:
    if not type.children:
        return WireColumn("UInt8", "0", "tuple()")
    wires = [_wire(child, format, depth) for child in type.children]
    names = [child.field or "" for child in type.children]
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


def _map(type: DataType, format: str, depth: int) -> WireColumn:
    key, value = (_wire(child, format, depth + 1) for child in type.children)
    if format == "Parquet" and _is_plain(key, value):
        return WireColumn(f"Map({key.wire_type}, {value.wire_type})")
    # Pairs, because a JSON object has only text keys and most readers drop repeated ones.
    fields = (replace(type.children[0], field="key"), replace(type.children[1], field="value"))
    pairs = _wire(DataType("Array", (DataType("Tuple", fields),)), format, depth)
    unnamed = DataType("Array", (DataType("Tuple", type.children),))
    return WireColumn(
        pairs.wire_type, _fill(pairs.encode, cast(VALUE, unnamed)), cast(pairs.decode, type)
    )


def _variant(type: DataType, format: str, depth: int) -> WireColumn:
    """A tuple with an array for each member type. At most one of them has an element."""
    wire_types, encoders, decoders = [], [], []
    for position, member in enumerate(type.children, 1):
        inner = _wire(member, format, depth + 1)
        held = f"assumeNotNull(variantElement({VALUE}, {type_literal(member)}))"
        is_held = f"toString(variantType({VALUE})) = {type_literal(member)}"
        # Cast straight to the whole type, a string may be parsed as another member.
        alone = cast(cast(inner.decode, member), f"Variant({member})")
        array = _array(replace(inner, decode=cast(alone, type)), depth)
        wire_types.append(array.wire_type)
        encoders.append(_fill(array.encode, f"arrayResize([{held}], {is_held})"))
        decoders.append(_fill(array.decode, f"tupleElement({VALUE}, {position})"))
    return WireColumn(
        f"Tuple({', '.join(wire_types)})",
        f"tuple({', '.join(encoders)})",
        f"arrayElement(arrayConcat({', '.join(decoders)}), 1)",
    )
