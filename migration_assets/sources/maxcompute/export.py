"""Passes one partition's rows through the engine, which digests them and writes the files."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

from migration_assets.clickhouse.checksum import row_hash_sql
from migration_assets.clickhouse.expiry import unexpired
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.sql_text import substitute
from migration_assets.clickhouse.staged_files import FileLayout
from migration_assets.model.checksum import Checksum, total
from migration_assets.sources.base import ExportOrder
from migration_assets.sources.engine import Engine, Spool
from migration_assets.sources.maxcompute.aggregates import Aggregates
from migration_assets.sources.maxcompute.reading import Reading
from migration_assets.sources.maxcompute.values import Fitter

# One takes rows while the other writes a file, so the downloads never wait for the bucket.
_STAGERS = 2
# Nothing overlaps the writing of the last file, so each is a small share of what came before.
_SMALLEST_FILE, _SHARE = 16 * 2**20, 8


class Export:
    """With no order, it only computes the fingerprint."""

    def __init__(
        self,
        reading: Reading,
        engine: Engine,
        values: Mapping[str, str],
        order: ExportOrder | None = None,
        instant: int | None = None,
    ) -> None:
        self._reading, self._engine, self._values, self._order = reading, engine, values, order
        self._plan, self._instant = reading.plan, instant
        self._expressions = _expressions(reading, values)
        self._fitter = Fitter(reading.layout, reading.columns)
        self._aggregates = Aggregates(reading) if reading.layout.entry.compare_by_sql else None
        self._turn, self._has_failed = threading.Lock(), False
        self._files = self._bytes = 0

    @property
    def substitutions(self) -> dict[str, int]:
        return dict(self._fitter.substitutions)

    def run(self) -> Checksum:
        layout = self._reading.layout
        stored = (*self._reading.columns, *layout.flags)
        structure = ", ".join(f"{identifier(name)} {layout.type_of(name)}" for name in stored)
        batches = self._reading.open(self._values).batches()
        with closing(batches), ThreadPoolExecutor(_STAGERS) as pool:
            stagers = [pool.submit(self._stage_all, structure, batches) for _ in range(_STAGERS)]
        checksum = total(stager.result() for stager in stagers)
        if self._aggregates:
            self._aggregates.compare(self._values)
        return checksum

    def _stage_all(self, structure: str, batches: Iterator[Any]) -> Checksum:
        checksum = Checksum()
        try:
            while staged := self._stage_one(structure, batches):
                checksum += staged
        except BaseException:
            self._has_failed = True
            raise
        return checksum

    def _stage_one(self, structure: str, batches: Iterator[Any]) -> Checksum | None:
        with ExitStack() as stack:
            with self._turn:
                first = None if self._has_failed else next(batches, None)
                if first is None:
                    return None
                spool = stack.enter_context(self._engine.spool(structure))
                spool.fill_from_arrow(self._one_file(chain([first], batches)))
                self._files = number = self._files + 1
            if order := self._order:
                layout = FileLayout(order.route, self._plan.fields, self._plan.conversions)
                spool.write(f"{order.prefix}rows{number:06d}", layout, self._expressions)
            return self._checksum(spool)

    def _one_file(self, batches: Iterator[Any]) -> Iterator[Any]:
        end = self._bytes + max(_SMALLEST_FILE, self._bytes // _SHARE)
        for received in batches:
            yield (batch := self._fitted(received))
            self._bytes += batch.nbytes
            if self._bytes >= end:
                return

    def _fitted(self, received: Any) -> Any:
        batch = self._fitter.fit(received)
        if self._aggregates:
            self._aggregates.add(batch)
        return batch

    def _checksum(self, spool: Spool) -> Checksum:
        pairs = zip(self._plan.fields, self._expressions, strict=True)
        values = {field.name: (sql, field.type, field.type) for field, sql in pairs}
        kept = unexpired(self._plan, values, self._instant)
        [row] = spool.rows(
            f"SELECT count(), sum({row_hash_sql(self._plan.scheme, kept.values)}) "
            f"FROM {spool.table} WHERE {' AND '.join(kept.conditions) or 1}"
        )
        return Checksum(*row)


def _expressions(reading: Reading, values: Mapping[str, str]) -> list[str]:
    """Of the copied columns, over the spool, which does not store those that never vary."""
    constants = {
        name: f"CAST({literal(value)}, {literal(reading.layout.type_of(name))})"
        for name, value in reading.constants(values).items()
    }
    return [substitute(column.expression, constants) for column in reading.plan.columns]
