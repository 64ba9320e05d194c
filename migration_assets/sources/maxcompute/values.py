"""Makes received batches fit ClickHouse's types, or says which value cannot."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from migration_assets.model.errors import MigrationError
from migration_assets.sources.arrow import as_list, count_null_collections
from migration_assets.sources.maxcompute import types
from migration_assets.sources.maxcompute.catalogue import FLAG_SUFFIX, Layout
from migration_assets.sources.maxcompute.timestamps import NANOS, timestamp_text

# The seconds whose every nanosecond fits in 64 bits.
_FIRST_SECOND, _LAST_SECOND = -9_223_372_036, 9_223_372_035


class Fitter:
    def __init__(self, layout: Layout, columns: Mapping[str, Any]) -> None:
        self._layout, self._columns = layout, columns
        self.substitutions: Counter[str] = Counter()

    def fit(self, batch: Any) -> Any:
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, kind in self._columns.items():
            array = arrays[name]
            if types.is_collection(kind):
                if name + FLAG_SUFFIX in self._layout.flags:
                    arrays[name + FLAG_SUFFIX] = array.is_null()
                arrays[name] = self._collection(name, array)
            elif array.null_count and not self._layout.type_of(name).startswith("Nullable"):
                raise self._conversion_error(name, "NULL, though it is declared NOT NULL.")
            elif pa.types.is_struct(array.type):
                arrays[name] = self.timestamps(name, array)
        return pa.record_batch(arrays)

    def timestamps(self, name: str, array: Any) -> Any:
        """From seconds and nanoseconds."""
        seconds, nanos = array.flatten()
        if self._layout.entry.wide_timestamps:
            unit, step = "us", 1000
            is_conversion_error = pc.not_equal(pc.multiply(pc.divide(nanos, step), step), nanos)
            complaint = "which needs nanoseconds. Remove wide_timestamps"
        else:
            unit, step = "ns", 1
            is_conversion_error = pc.or_(
                pc.less(seconds, _FIRST_SECOND), pc.greater(seconds, _LAST_SECOND)
            )
            complaint = "outside the years 1677 to 2262. Set `wide_timestamps: true`"
        if (row := pc.index(is_conversion_error, True).as_py()) >= 0:
            shown = timestamp_text(seconds[row].as_py() * NANOS + nanos[row].as_py())
            raise self._conversion_error(
                name, f"{shown}, {complaint}, or leave the row out with `where`."
            )
        ticks = pc.add(pc.multiply(seconds, NANOS // step), pc.divide(nanos, step))
        return ticks.cast(pa.timestamp(unit, "UTC"))

    def _collection(self, name: str, array: Any) -> Any:
        policy, nulls = self._layout.entry.null_collections, count_null_collections(array)
        if not nulls:
            return array
        if policy == "empty":
            self.substitutions[f"NULL collections in {name} became empty"] += nulls
        elif policy == "stop" or nulls > array.null_count:
            exact = f"`null_collections: flag` to keep the fact in {name}{FLAG_SUFFIX}, or "
            raise self._conversion_error(
                name,
                "a NULL array, map or struct, which ClickHouse has no value for. "
                f"Set {exact * (nulls == array.null_count)}`null_collections: empty`.",
            )
        return _without_nulls(array)

    def _conversion_error(self, name: str, what: str) -> MigrationError:
        return MigrationError(f"Column {name} of {self._layout.name} holds {what}")


def _without_nulls(array: Any) -> Any:
    """What lies under a NULL is arbitrary, so the array is built anew."""
    kind = array.type
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(
            list(map(_without_nulls, array.flatten())), fields=list(kind)
        )
    if not pa.types.is_nested(kind):
        return array
    rows = as_list(array)
    ends = pc.cumulative_sum(rows.value_lengths().fill_null(0))
    offsets, items = (
        pa.concat_arrays([pa.array([0], pa.int32()), ends]),
        _without_nulls(rows.flatten()),
    )
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets, *items.flatten())
    return pa.ListArray.from_arrays(offsets, items)
