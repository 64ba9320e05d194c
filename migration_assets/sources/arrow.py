"""Finds the NULL arrays, maps and structs in Arrow data, which ClickHouse has no value for."""

from typing import Any

import pyarrow as pa


def as_list(array: Any) -> Any:
    """Returns an Arrow map as a list of its entries, and a list as it is."""
    kind = array.type
    if not pa.types.is_map(kind):
        return array
    return array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))


def count_null_collections(array: Any) -> int:
    """Counts the NULL arrays, maps and structs at any depth."""
    if pa.types.is_struct(array.type):
        children = array.drop_null().flatten()
    elif pa.types.is_nested(array.type):
        children = [as_list(array).flatten()]
    else:
        return 0
    return int(array.null_count) + sum(map(count_null_collections, children))
