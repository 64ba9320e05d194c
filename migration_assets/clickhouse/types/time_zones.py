"""A time zone changes how an instant is shown and grouped, never its bytes."""

from dataclasses import replace

from migration_assets.clickhouse.quoting import literal
from migration_assets.clickhouse.types.layout import scale, with_state_version
from migration_assets.clickhouse.types.parser import DataType, parse_type

# A Variant identifies and orders its members by their full names, and a JSON column is converted
# through text, so inside these a zone is part of the data.
_ZONE_IS_DATA = ("Variant", "JSON")


def pin_time_zone(data_type: str, zone: str) -> str:
    """Give `zone` to every DateTime and DateTime64 that has none, except in Variant and JSON."""
    return str(_with_zone(parse_type(data_type), literal(zone)))


def same_type(a: str, b: str) -> bool:
    """Whether two types are equal apart from time zones, and so have the same bytes on disk.

    The version of an aggregate state does not count either: a server adds its own to a new table,
    and each part records the one that it was written in.
    """
    return _with_zone(parse_type(a), None) == _with_zone(parse_type(b), None)


def _with_zone(data_type: DataType, zone: str | None) -> DataType:
    """Fill in missing zones or, given None, remove all zones and state versions."""
    if data_type.name == "AggregateFunction" and zone is None:
        data_type = with_state_version(data_type, "0")
    if data_type.name in ("DateTime", "DateTime64"):
        precision = (str(scale(data_type)),) if data_type.name == "DateTime64" else ()
        zones = (data_type.parameters[len(precision) :] or (zone,)) if zone else ()
        return replace(data_type, arguments=(*precision, *zones) or None)
    if data_type.name in _ZONE_IS_DATA or data_type.arguments is None:
        return data_type
    arguments = (
        each if isinstance(each, str) else _with_zone(each, zone) for each in data_type.arguments
    )
    return replace(data_type, arguments=tuple(arguments))
