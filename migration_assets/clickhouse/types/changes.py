"""Loading into an existing column whose type is not the source's."""

from dataclasses import replace
from typing import Literal

from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.types.layout import cast, element_name, underlying, widest_decimal
from migration_assets.clickhouse.types.parser import DataType, parse_type
from migration_assets.clickhouse.types.scalar_changes import Change, any_of, scalar_change
from migration_assets.clickhouse.types.time_zones import same_type
from migration_assets.model.errors import MigrationError

TypeChange = Literal["same", "widens", "narrows", "incompatible"]


class _IncompatibleError(MigrationError):
    pass


def type_change(source_type: str, target_type: str) -> TypeChange:
    """`widens`: every value fits exactly. `narrows`: some do, and `misfit` finds the others."""
    if same_type(source_type, target_type):
        return "same"
    try:
        return "narrows" if _column_change("value", source_type, target_type).misfit else "widens"
    except _IncompatibleError:
        return "incompatible"


def convert(expression: str, source_type: str, target_type: str) -> str:
    """The value in the target's type. The server throws on a misfit, NULL included."""
    if same_type(source_type, target_type):
        return expression
    change = _column_change(expression, source_type, target_type)
    if not change.misfit:
        return cast(change.converted, target_type)
    message = literal(f"A value of {source_type} does not fit {target_type}")
    # As an index, the check cannot be optimised away.
    checked = f"arrayElement([{change.converted}], 1 + throwIf({change.misfit}, {message}))"
    return cast(checked, target_type)


def misfit(expression: str, source_type: str, target_type: str) -> str:
    """True for the values that the target's type would not hold exactly. Never throws."""
    return f"({_column_change(expression, source_type, target_type).misfit or 0})"


def change_back(expression: str, source_type: str, stored_type: str) -> Change:
    """A stored value as the source held it, where a misfit cannot have come from the source."""
    source = _with_all_digits(parse_type(source_type))
    stored = _with_all_digits(parse_type(stored_type))
    return _change(f"({expression})", stored, source, 0)


def _with_all_digits(data_type: DataType) -> DataType:
    """A Decimal column can hold more digits than it declares, so those are not foreign."""
    if data_type.name == "Decimal":
        return widest_decimal(data_type)
    if not data_type.arguments or data_type.name in ("AggregateFunction", "Variant", "JSON"):
        return data_type
    arguments = (a if isinstance(a, str) else _with_all_digits(a) for a in data_type.arguments)
    return replace(data_type, arguments=tuple(arguments))


def _column_change(expression: str, source_type: str, target_type: str) -> Change:
    return _change(f"({expression})", parse_type(source_type), parse_type(target_type), 0)


def _change(value: str, source: DataType, target: DataType, depth: int) -> Change:
    """Exact up to wrappers, zones and field names, which a final cast restores."""
    source, target = underlying(source), underlying(target)
    if same_type(str(source), str(target)):
        return Change(value)
    change: Change | None
    if "Nullable" in (source.name, target.name):
        change = _nullable(value, source, target, depth)
    elif source.name == target.name == "Array":
        change = _array(value, source.children[0], target.children[0], depth)
    elif source.name == target.name == "Map":
        change = _map(value, source, target, depth)
    elif source.name == target.name == "Tuple":
        change = _tuple(value, source, target, depth)
    else:
        change = scalar_change(value, source, target)
    if change is None:
        raise _IncompatibleError(
            f"There is no exact conversion between {source} and {target}."
            " Give the target column the source's type."
        )
    return change


def _nullable(value: str, source: DataType, target: DataType, depth: int) -> Change:
    if source.name != "Nullable":
        inner = _change(value, source, target.children[0], depth)
        return Change(f"toNullable({inner.converted})", inner.misfit)
    present, is_null = f"assumeNotNull({value})", f"isNull({value})"
    if target.name != "Nullable":
        inner = _change(present, source.children[0], target, depth)
        return Change(inner.converted, any_of(is_null, inner.misfit))
    inner = _change(present, source.children[0], target.children[0], depth)
    return Change(
        f"if({is_null}, NULL, {inner.converted})",
        inner.misfit and f"(isNotNull({value}) AND {inner.misfit})",
    )


def _array(array: str, source: DataType, target: DataType, depth: int) -> Change:
    element = element_name(depth)
    inner = _change(element, source, target, depth + 1)
    if inner == Change(element):
        return Change(array)
    return Change(
        f"arrayMap({element} -> {inner.converted}, {array})",
        inner.misfit and f"arrayExists({element} -> {inner.misfit}, {array})",
    )


def _map(value: str, source: DataType, target: DataType, depth: int) -> Change:
    keys = _array(f"mapKeys({value})", source.children[0], target.children[0], depth)
    values = _array(f"mapValues({value})", source.children[1], target.children[1], depth)
    return Change(
        cast(f"tuple({keys.converted}, {values.converted})", target),
        any_of(keys.misfit, values.misfit),
    )


def _tuple(value: str, source: DataType, target: DataType, depth: int) -> Change | None:
    """Fields pair up by position; if both tuples name them, the names must agree."""
    if len(source.children) != len(target.children):
        return None
    pairs = list(zip(source.children, target.children, strict=True))
    if any(a.field and b.field and a.field.strip("`") != b.field.strip("`") for a, b in pairs):
        return None
    fields = [
        _change(f"tupleElement({value}, {position})", a, b, depth)
        for position, (a, b) in enumerate(pairs, 1)
    ]
    return Change(
        f"tuple({', '.join(field.converted for field in fields)})",
        any_of(*(field.misfit for field in fields)),
    )
