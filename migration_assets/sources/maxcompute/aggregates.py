"""A second opinion on the received values, from MaxCompute's own SQL."""

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from migration_assets.model.errors import MigrationError
from migration_assets.sources.maxcompute import types
from migration_assets.sources.maxcompute.download import Download
from migration_assets.sources.maxcompute.failures import RestartError
from migration_assets.sources.maxcompute.reading import Reading, identifier
from migration_assets.sources.maxcompute.values import Fitter


class _Aggregate(NamedTuple):
    sql: str
    of_batch: Callable[[Any], Any]
    combine: Callable[[Iterable[Any]], Any]


_COUNT = _Aggregate("COUNT({})", pc.count, sum)
_BYTES = _Aggregate("SUM(LENGTHB({}))", lambda array: pc.sum(pc.binary_length(array)), sum)
# Numbers come back as text, so that a fault in reading their type cannot hide on both sides.
_SUM = _Aggregate(
    "CAST(SUM(CAST({} AS DECIMAL(38,0))) AS STRING)",
    lambda array: pc.sum(array.cast(pa.decimal128(38, 0))),
    lambda sums: sum(map(int, sums)),
)
_TEXT_ENDS = (
    _Aggregate("CAST(MIN({}) AS STRING)", pc.min, min),
    _Aggregate("CAST(MAX({}) AS STRING)", pc.max, max),
)
_ENDS = (_Aggregate("MIN({})", pc.min, min), _Aggregate("MAX({})", pc.max, max))
# Beside the count. The sum of floats depends on their order.
_BY_FAMILY: dict[str, tuple[_Aggregate, ...]] = {
    **dict.fromkeys(types.INTEGERS, (_SUM,)),
    **dict.fromkeys(("date", "datetime", *types.TIMESTAMPS), _ENDS),
    "decimal": _TEXT_ENDS,
    "string": (_BYTES,),
}


class Aggregates:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._rows = reading, 0
        self._found: dict[tuple[str, _Aggregate], Any] = {
            (name, aggregate): None
            for name, kind in reading.columns.items()
            if not types.is_collection(kind) and types.family(kind) != "json"
            for aggregate in (_COUNT, *_BY_FAMILY.get(types.family(kind), ()))
        }

    def add(self, batch: Any) -> None:
        self._rows += len(batch)
        for (name, aggregate), so_far in self._found.items():
            both = [v for v in (so_far, _plain(aggregate.of_batch(batch[name]))) if v is not None]
            self._found[name, aggregate] = aggregate.combine(both) if both else None

    def compare(self, values: Mapping[str, str]) -> None:
        reading = self._reading
        figures = [("", "COUNT(*)", self._rows)] + [
            (
                name,
                aggregate.sql.format(identifier(name)),
                found or 0 if aggregate is _COUNT else found,
            )
            for (name, aggregate), found in self._found.items()
        ]
        selected = [f"{sql} AS a{number}" for number, (_, sql, _) in enumerate(figures)]
        session = reading.client.open_result(reading.select(selected, values))
        columns = {column.name: column.type for column in session.schema.simple_columns}
        download = Download(
            reading.client, str(reading.plan.name), session, columns, is_result=True
        )
        if len(batches := list(download.batches())) != 1:
            raise RestartError("The result of compare_by_sql does not have one row.")
        [batch] = batches
        for number, (name, sql, found) in enumerate(figures):
            array = batch[f"a{number}"]
            if pa.types.is_struct(array.type):
                array = Fitter(reading.layout, {}).timestamps(name, array)
            if (expected := _plain(array[0])) != found:
                raise MigrationError(
                    f"{sql} is {expected} by MaxCompute SQL, but {found} in the rows that Tunnel "
                    "sent. If the partition was being written, run again; if not, try "
                    "`read_by_sql: true`."
                )


def _plain(scalar: Any) -> Any:
    if not scalar.is_valid:
        return None
    if pa.types.is_binary(scalar.type):
        return Decimal(scalar.as_py().decode())
    return scalar.value if pa.types.is_temporal(scalar.type) else scalar.as_py()
