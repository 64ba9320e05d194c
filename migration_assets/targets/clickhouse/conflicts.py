"""Rows that share a unique key. They always share a partition and a shard too."""

from collections.abc import Callable, Collection

from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import TransientError
from migration_assets.model.partition import ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.model.table import TableName
from migration_assets.model.transforms import OnConflict, RejectedRows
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
        if (transforms := placement.plan.transforms) is None:
            raise TypeError(placement.plan.name)
        self._placement, self._plan, self._transforms = placement, placement.plan, transforms
        self._live = placement.table.stored_in
        self._key = f"tuple({', '.join(map(identifier, transforms.unique_key))})"
        # As in SQL, a key with a NULL in it conflicts with nothing.
        self._has_key = " AND ".join(f"isNotNull({identifier(n)})" for n in transforms.unique_key)
        self._columns = ", ".join(identifier(c.name) for c in placement.table.stored_columns)
        self._replaces = transforms.on_conflict is OnConflict.REPLACE
        self._settings: QuerySettings = {**self._plan.query_settings, **SPILL_SETTINGS}

    def settle(
        self, spare: Spare, scratch: ClickHouseScratch, ids: Collection[str], prefix: str
    ) -> dict[str, RejectedRows]:
        files: dict[str, list[str]] = {}
        winners, rewritten = None, list[ShardPartition]()
        stored = self._placement.table.stored_columns
        columns = {column.name: (identifier(column.name), column.type) for column in stored}
        for shard_partition in sorted(scratch.shard_partitions(ids)):
            node, ranked = self._node(shard_partition), self._ranked(scratch.name, shard_partition)
            own = self._sums(shard_partition, f"(SELECT * FROM {ranked} WHERE _loses)")
            losers = [f"SELECT {self._columns}, _digest FROM {ranked} WHERE _loses"] * bool(
                own.rows
            )
            if self._plan.mode is Mode.APPEND and self._replaces:
                replaced = self._live_rows(
                    shard_partition, f"{self._key} IN {self._keys(scratch.name, shard_partition)}"
                )
                losers += [f"SELECT * FROM {replaced}"] * bool(
                    self._sums(shard_partition, replaced).rows
                )
            if not losers:
                continue
            key = f"{prefix}{segment(shard_partition.partition)}-{shard_partition.shard}.jsonl"
            rows = f"(SELECT *, {self._reason} AS _reason FROM ({' UNION ALL '.join(losers)}))"
            write_rows(node, self._placement.staging, key, columns, rows, self._settings)
            files.setdefault(shard_partition.partition, []).append(key)
            if own.rows:
                winners = winners or spare()
                self._copy(winners, shard_partition, f"(SELECT * FROM {ranked} WHERE NOT _loses)")
                self._require(
                    shard_partition, self._rows(scratch.name, shard_partition), winners, own
                )
                rewritten.append(shard_partition)
        if winners:
            scratch.take(winners, rewritten)
            winners.drop()
        node, staging = self._placement.nodes[0], self._placement.staging
        return {k: read_back(node, staging, keys, "conflicting") for k, keys in files.items()}

    def merge(self, merged: ClickHouseScratch, pending_append: TableName) -> None:
        """Rebuilds each receiving slot beside the live one, so readers never see a key twice."""
        shard_partitions = self._placement.shard_partitions(pending_append)
        ids = {shard_partition.partition for shard_partition in shard_partitions}
        before = self._placement.shard_partitions(self._live, ids)
        for shard_partition in shard_partitions:
            staying = self._live_rows(
                shard_partition, f"{self._key} NOT IN {self._keys(pending_append, shard_partition)}"
            )
            arriving = self._rows(pending_append, shard_partition)
            rows = f"(SELECT * FROM {staying} UNION ALL SELECT * FROM {arriving})"
            self._copy(merged, shard_partition, rows)
            if self._sums(shard_partition, rows) != self._sums(
                shard_partition, self._rows(merged.name, shard_partition)
            ):
                raise self._busy()
        if self._placement.shard_partitions(self._live, ids) != before:
            raise self._busy()
        merged.shard_partitions()  # From now on it must show these rows.

    def _busy(self) -> TransientError:
        return TransientError(f"Others keep changing {self._plan.target.name}.")

    @property
    def _reason(self) -> str:
        lead = literal(f"Another row has ({', '.join(self._transforms.unique_key)}) = ")
        return f"concat({lead}, {quoted_value(self._key)})"

    def _node(self, shard_partition: ShardPartition) -> Node:
        return self._placement.nodes[shard_partition.shard]

    def _rows(
        self, table: TableName, shard_partition: ShardPartition, *, final: bool = False
    ) -> str:
        reading = self._placement.reading(table, self._plan.written, final=final, instant=None)
        rows = reading.rows_sql([shard_partition.partition])
        return f"(SELECT {self._columns}, {reading.row_hash} AS _digest {rows})"

    def _live_rows(self, shard_partition: ShardPartition, condition: str) -> str:
        rows = self._rows(self._live, shard_partition, final=True)
        return f"(SELECT * FROM {rows} WHERE {condition})"

    def _keys(self, table: TableName, shard_partition: ShardPartition) -> str:
        rows = self._rows(table, shard_partition, final=table == self._live)
        return f"(SELECT {self._key} FROM {rows} WHERE {self._has_key})"

    def _ranked(self, table: TableName, shard_partition: ShardPartition) -> str:
        """With `_loses`. The digest breaks ties, so that every attempt picks the same row."""
        direction = " DESC" if self._replaces else ""
        order = [identifier(name) + direction for name in self._transforms.conflict_order]
        window = f"PARTITION BY {self._key} ORDER BY {', '.join([*order, '_digest'])}"
        loses = "_rank > 1"
        if self._plan.mode is Mode.APPEND and not self._replaces:
            loses += f" OR {self._key} IN {self._keys(self._live, shard_partition)}"
        return (
            f"(SELECT *, {self._has_key} AND ({loses}) AS _loses FROM "
            f"(SELECT *, row_number() OVER ({window}) AS _rank "
            f"FROM {self._rows(table, shard_partition)}))"
        )

    def _sums(self, shard_partition: ShardPartition, rows: str) -> Checksum:
        sql = f"SELECT count(), sum(_digest) FROM {rows}"
        return Checksum(*self._node(shard_partition).rows(sql, self._settings, heavy=True)[0])

    def _copy(self, into: ClickHouseScratch, shard_partition: ShardPartition, rows: str) -> None:
        self._node(shard_partition).execute(
            f"INSERT INTO {identifier(*into.name)} ({self._columns}) "
            f"SELECT {self._columns} FROM {rows}",
            {**self._settings, **LOAD_SETTINGS, **batch_settings(self._plan.batch)},
            heavy=True,
            displacing=into.token,
        )

    def _require(
        self, shard_partition: ShardPartition, rows: str, winners: ClickHouseScratch, lost: Checksum
    ) -> None:
        if self._sums(
            shard_partition, self._rows(winners.name, shard_partition)
        ) + lost != self._sums(shard_partition, rows):
            raise self._busy()
