"""Rows that share a unique key. They always share a partition and a shard too."""

from collections.abc import Callable, Collection

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.model.errors import TransientError
from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.partition import Slot
from migration_assets.model.plan import Mode
from migration_assets.model.shaping import OnConflict, SetAside
from migration_assets.model.table import TableName
from migration_assets.staging.keys import segment
from migration_assets.targets.clickhouse.parcel import SPILL_SETTINGS
from migration_assets.targets.clickhouse.placement import Placement, quoted_value
from migration_assets.targets.clickhouse.scratch import (
    LOAD_SETTINGS,
    ClickHouseScratch,
    batch_settings,
)
from migration_assets.targets.clickhouse.set_aside import read_back, write_rows

Spare = Callable[[], ClickHouseScratch]


class Conflicts:
    def __init__(self, placement: Placement) -> None:
        if (shaping := placement.plan.shaping) is None:
            raise TypeError(placement.plan.name)
        self._placement, self._plan, self._shaping = placement, placement.plan, shaping
        self._live = placement.table.stored_in
        self._key = f"tuple({', '.join(map(identifier, shaping.unique_key))})"
        # As in SQL, a key with a NULL in it conflicts with nothing.
        self._has_key = " AND ".join(f"isNotNull({identifier(n)})" for n in shaping.unique_key)
        self._columns = ", ".join(identifier(c.name) for c in placement.table.stored_columns)
        self._replaces = shaping.on_conflict is OnConflict.REPLACE
        self._settings: QuerySettings = {**self._plan.query_settings, **SPILL_SETTINGS}

    def settle(
        self, spare: Spare, scratch: ClickHouseScratch, ids: Collection[str], prefix: str
    ) -> dict[str, SetAside]:
        files: dict[str, list[str]] = {}
        winners, rewritten = None, list[Slot]()
        stored = self._placement.table.stored_columns
        columns = {column.name: (identifier(column.name), column.type) for column in stored}
        for slot in sorted(scratch.slots(ids)):
            node, ranked = self._node(slot), self._ranked(scratch.name, slot)
            own = self._sums(slot, f"(SELECT * FROM {ranked} WHERE _loses)")
            losers = [f"SELECT {self._columns}, _digest FROM {ranked} WHERE _loses"] * bool(
                own.rows
            )
            if self._plan.mode is Mode.APPEND and self._replaces:
                replaced = self._live_rows(slot, f"{self._key} IN {self._keys(scratch.name, slot)}")
                losers += [f"SELECT * FROM {replaced}"] * bool(self._sums(slot, replaced).rows)
            if not losers:
                continue
            key = f"{prefix}{segment(slot.partition)}-{slot.shard}.jsonl"
            rows = f"(SELECT *, {self._reason} AS _reason FROM ({' UNION ALL '.join(losers)}))"
            write_rows(node, self._placement.staging, key, columns, rows, self._settings)
            files.setdefault(slot.partition, []).append(key)
            if own.rows:
                winners = winners or spare()
                self._copy(winners, slot, f"(SELECT * FROM {ranked} WHERE NOT _loses)")
                self._require(slot, self._rows(scratch.name, slot), winners, own)
                rewritten.append(slot)
        if winners:
            scratch.take(winners, rewritten)
            winners.drop()
        node, staging = self._placement.nodes[0], self._placement.staging
        return {k: read_back(node, staging, keys, "conflicting") for k, keys in files.items()}

    def merge(self, merged: ClickHouseScratch, parcel: TableName) -> None:
        """Rebuilds each receiving slot beside the live one, so readers never see a key twice."""
        slots = self._placement.slots(parcel)
        ids = {slot.partition for slot in slots}
        before = self._placement.slots(self._live, ids)
        for slot in slots:
            staying = self._live_rows(slot, f"{self._key} NOT IN {self._keys(parcel, slot)}")
            rows = f"(SELECT * FROM {staying} UNION ALL SELECT * FROM {self._rows(parcel, slot)})"
            self._copy(merged, slot, rows)
            if self._sums(slot, rows) != self._sums(slot, self._rows(merged.name, slot)):
                raise self._busy()
        if self._placement.slots(self._live, ids) != before:
            raise self._busy()
        merged.slots()  # From now on it must show these rows.

    def _busy(self) -> TransientError:
        return TransientError(f"Others keep changing {self._plan.target.name}.")

    @property
    def _reason(self) -> str:
        lead = literal(f"Another row has ({', '.join(self._shaping.unique_key)}) = ")
        return f"concat({lead}, {quoted_value(self._key)})"

    def _node(self, slot: Slot) -> Node:
        return self._placement.nodes[slot.shard]

    def _rows(self, table: TableName, slot: Slot, *, settled: bool = False) -> str:
        reading = self._placement.reading(table, self._plan.written, settled=settled, instant=None)
        rows = reading.rows_sql([slot.partition])
        return f"(SELECT {self._columns}, {reading.digest} AS _digest {rows})"

    def _live_rows(self, slot: Slot, condition: str) -> str:
        return f"(SELECT * FROM {self._rows(self._live, slot, settled=True)} WHERE {condition})"

    def _keys(self, table: TableName, slot: Slot) -> str:
        rows = self._rows(table, slot, settled=table == self._live)
        return f"(SELECT {self._key} FROM {rows} WHERE {self._has_key})"

    def _ranked(self, table: TableName, slot: Slot) -> str:
        """With `_loses`. The digest breaks ties, so that every attempt picks the same row."""
        direction = " DESC" if self._replaces else ""
        order = [identifier(name) + direction for name in self._shaping.conflict_order]
        window = f"PARTITION BY {self._key} ORDER BY {', '.join([*order, '_digest'])}"
        loses = "_rank > 1"
        if self._plan.mode is Mode.APPEND and not self._replaces:
            loses += f" OR {self._key} IN {self._keys(self._live, slot)}"
        return (
            f"(SELECT *, {self._has_key} AND ({loses}) AS _loses FROM "
            f"(SELECT *, row_number() OVER ({window}) AS _rank FROM {self._rows(table, slot)}))"
        )

    def _sums(self, slot: Slot, rows: str) -> Fingerprint:
        sql = f"SELECT count(), sum(_digest) FROM {rows}"
        return Fingerprint(*self._node(slot).rows(sql, self._settings, heavy=True)[0])

    def _copy(self, into: ClickHouseScratch, slot: Slot, rows: str) -> None:
        self._node(slot).execute(
            f"INSERT INTO {identifier(*into.name)} ({self._columns}) "
            f"SELECT {self._columns} FROM {rows}",
            {**self._settings, **LOAD_SETTINGS, **batch_settings(self._plan.batch)},
            heavy=True,
            displacing=into.token,
        )

    def _require(
        self, slot: Slot, rows: str, winners: ClickHouseScratch, lost: Fingerprint
    ) -> None:
        if self._sums(slot, self._rows(winners.name, slot)) + lost != self._sums(slot, rows):
            raise self._busy()
