"""Older servers know only the years 1900 to 2299. They store other dates, but show them clamped."""

from migration_assets.clickhouse.types.layout import element_name, scale, to_count, underlying
from migration_assets.clickhouse.types.parser import DataType, parse_type
from migration_assets.clickhouse.types.scalar_changes import any_of

_DAYS = range(-25567, 120530)


def outside_old_calendar(expression: str, data_type: str) -> str | None:
    """True for a value with such a date in it. None if the type has no Date32 or DateTime64."""
    return _outside(f"({expression})", parse_type(data_type), 0)


def in_old_calendar(value: str, data_type: DataType) -> str:
    per_day = 1 if data_type.name == "Date32" else 86400 * 10 ** scale(data_type)
    # Nanoseconds end in 2262, and parsers refuse their last seconds.
    last = min(_DAYS.stop * per_day - 1, 9_223_372_035 * 10**9)
    return f"({to_count(value, data_type)} BETWEEN {_DAYS.start * per_day} AND {last})"


def _outside(value: str, data_type: DataType, depth: int) -> str | None:
    data_type = underlying(data_type)
    match data_type.name:
        case "Date32" | "DateTime64":
            return f"(NOT {in_old_calendar(value, data_type)})"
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
