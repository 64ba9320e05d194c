"""Which of ClickHouse's types ByteHouse holds, and in what form."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from migration_assets.clickhouse.types import DataType, parse_type
from migration_assets.clickhouse.types.parser import INTEGER_BITS, underlying
from migration_assets.model.errors import MigrationError
from migration_assets.model.plan import Conversion
from migration_assets.model.table import Column, TableName

BITMAP = "BitMap64"
# How the core sees a BitMap64: its members, in order.
BITMAP_MEMBERS = "Array(UInt64)"

_HELD = {
    *(name for name, bits in INTEGER_BITS.items() if bits <= 256),
    *("Float32", "Float64", "Decimal", "Bool", "String", "FixedString", "Enum8", "Enum16"),
    *("Date", "Date32", "DateTime", "DateTime64", "UUID", "IPv4", "IPv6"),
    *("Array", "Tuple", "Map", "Nullable", "LowCardinality"),
    *("Point", "Ring", "Polygon", "MultiPolygon"),
}
_WIDENED = {"BFloat16": "Float32"}
_MOST_DIGITS = 76
_BITMAP_STATE = re.compile(r"AggregateFunction\((?:\d+, )?groupBitmap, (U?Int\d+)\)")
# Conversions to suggest for what cannot be held.
_REMEDIES = {
    "AggregateFunction": "finalizeAggregation($value)",
    "JSON": "toJSONString($value)",
    "Object": "toJSONString($value)",
}


def conversion_for(data_type: str) -> Conversion | None:
    """Returns the rule for a type that is held in another form. The source applies it."""
    if state := _BITMAP_STATE.fullmatch(data_type):
        # A small ClickHouse bitmap lists its members in the order of their arrival.
        return Conversion(data_type, "arraySort(bitmapToArray($value))", f"Array({state[1]})")
    tree = parse_type(data_type)
    held = _as_held(tree)
    if held == tree or next(_parts_not_held(held), None):
        return None
    return Conversion(data_type, "$value", str(held))


def declared(column: Column) -> Column:
    """Returns the column as ByteHouse will have it."""
    state = _BITMAP_STATE.fullmatch(column.native_type)
    if state and state[1].startswith("U") and column.type.startswith("Array(UInt"):
        return replace(column, type=BITMAP_MEMBERS, declared_type=BITMAP)
    # Without KV a map has a hidden column for each key, and holds fewer kinds of values.
    is_map = column.type.startswith("Map(")
    return replace(column, declared_type=f"{column.type} KV" if is_map else "")


def in_dialect(column: Column) -> Column:
    """Returns the column with its type as ByteHouse spells it."""
    return replace(column, type=column.declared_type or column.type)


def refuse_types_not_held(table: TableName, columns: Iterable[tuple[str, str]]) -> None:
    """Raises one error for all the (name, type) pairs that ByteHouse cannot hold."""
    found = [
        f"{name} {kind} (try `encode: {_REMEDIES.get(part.name, 'toString($value)')}`)"
        for name, kind in columns
        if (part := next(_parts_not_held(parse_type(kind)), None))
    ]
    if found:
        raise MigrationError(
            f"ByteHouse cannot hold these columns of {table}: {'; '.join(found)}. "
            "Add a rule for each type to `conversions`, or list the column in exclude_columns."
        )


def parts_of(data_type: DataType) -> Iterator[DataType]:
    """Yields a type and every type inside it."""
    yield data_type
    for child in data_type.children:
        yield from parts_of(child)


def _as_held(data_type: DataType) -> DataType:
    if data_type.name in _WIDENED:
        return replace(data_type, name=_WIDENED[data_type.name])
    if data_type.name not in _HELD:
        if (plain := underlying(data_type)).name == data_type.name:
            return data_type
        return replace(_as_held(plain), field=data_type.field)
    arguments = (a if isinstance(a, str) else _as_held(a) for a in data_type.arguments or ())
    return replace(data_type, arguments=tuple(arguments)) if data_type.arguments else data_type


def _parts_not_held(data_type: DataType) -> Iterator[DataType]:
    for part in parts_of(data_type):
        if (
            part.name not in _HELD
            or (part.name == "Decimal" and int(part.parameters[0]) > _MOST_DIGITS)
            or (part.name == "Nullable" and underlying(part.children[0]).name == "Tuple")
            or (part.name == "Tuple" and not part.children)
        ):
            yield part
