"""Reads of the table that users see."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager

from migration_assets.clickhouse.checksum import read_sum, row_hash_sql
from migration_assets.clickhouse.expiry import unexpired
from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.row_sets import RowSet, table_rows
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.clickhouse.topology import on_each
from migration_assets.clickhouse.transforms import TRANSFORM_SETTINGS, rejected_row_count
from migration_assets.model.checksum import EMPTY, Checksum, ColumnSum, total
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.partition import WHOLE_TABLE, PartitionState, ShardPartition
from migration_assets.model.transforms import RejectedRows
from migration_assets.targets.base import LiveTable, PartitionLock
from migration_assets.targets.clickhouse.claims import PartitionLocks
from migration_assets.targets.clickhouse.parcel import rows_among
from migration_assets.targets.clickhouse.placement import Placement, StagedRows
from migration_assets.targets.clickhouse.publisher import ClickHousePublisher


class ClickHouseTable(LiveTable):
    def __init__(self, placement: Placement, locks: PartitionLocks) -> None:
        self._placement, self._locks = placement, locks
        self._name = placement.table.stored_in
        self._publisher = ClickHousePublisher(placement, locks)

    def publisher(self) -> ClickHousePublisher:
        return self._publisher

    def lock(self, names: Collection[str] | None) -> AbstractContextManager[PartitionLock]:
        return self._locks.take(self._placement, names)

    def shard_partitions(
        self, ids: Collection[str] | None = None
    ) -> dict[ShardPartition, PartitionState]:
        return self._placement.shard_partitions(self._name, ids)

    def checksums(
        self, fields: Sequence[Field], ids: Collection[str], *, instant: int | None = None
    ) -> dict[ShardPartition, Checksum]:
        reading = self._placement.reading(self._name, fields, final=True, instant=instant)
        return self._placement.checksums(reading, ids)

    def column_sum(self, ids: Collection[str], column: str, *, instant: int | None) -> ColumnSum:
        placement = self._placement
        rows = placement.reading(self._name, placement.plan.written, final=True, instant=instant)
        shares = on_each(placement.nodes, lambda _, node: read_sum(node, rows, ids, column))
        return sum(shares, ColumnSum())

    def row_sets(self, ids: Collection[str], *, instant: int | None) -> list[RowSet]:
        placement = self._placement
        live = placement.reading(self._name, placement.plan.written, final=True, instant=instant)
        return [rows for node in placement.nodes for rows in table_rows(node, live, ids)]

    def staged_rows(self, manifest: Manifest, *, instant: int | None) -> RowSet:
        rows = StagedRows(self._placement, [manifest])
        staged = unexpired(self._placement.plan.as_written, rows.values, instant)
        return RowSet(
            node=self._placement.nodes[0],
            scheme=manifest.scheme,
            values=staged.values,
            settings=rows.settings,
            ids=frozenset([manifest.partition]),
            clauses=lambda _: f"FROM {rows.sql} WHERE {' AND '.join(staged.conditions) or 1}",
            label=manifest.partition,
        )

    def displaced_rows(self, partition: str, sets: Sequence[RejectedRows]) -> RowSet:
        return RowSet(
            node=self._placement.nodes[0],
            scheme=self._placement.plan.scheme,
            values={},
            hash_column="digest",
            settings=TRANSFORM_SETTINGS,
            ids=frozenset([partition]),
            clauses=lambda _: f"FROM {rejected_row_count(self._placement.staging, sets)} WHERE 1",
            label=partition,
        )

    def partitions_for(self, manifest: Manifest) -> set[str]:
        key = ", ".join(key_items(self._placement.table.partition_by))
        if not key:
            return {WHOLE_TABLE}
        rows = StagedRows(self._placement, [manifest])
        sql = f"SELECT DISTINCT partitionId({rows.evaluate(key)}) FROM {rows.sql}"
        return {row[0] for row in self._placement.nodes[0].rows(sql, rows.settings, heavy=True)}

    def rows_present(
        self, manifest: Manifest, ids: Collection[str], *, instant: int | None
    ) -> tuple[Checksum, Checksum]:
        if not manifest.checksum.rows:
            return EMPTY, EMPTY
        placement = self._placement
        rows = StagedRows(placement, [manifest])
        staged = unexpired(placement.plan.as_written, rows.values, instant)
        live = placement.reading(self._name, manifest.fields, final=True, instant=instant)

        def look(shard: int, node: Node) -> tuple[Checksum, Checksum]:
            where = " AND ".join([placement.shard_condition(shard, rows), *staged.conditions])
            digest = row_hash_sql(manifest.scheme, staged.values)
            return rows_among(
                node,
                f"{digest} AS _digest FROM {rows.sql} WHERE {where}",
                live,
                ids,
                rows.settings,
                rows.displaced,
            )

        shares = on_each(placement.nodes, look)
        return total(share[0] for share in shares), total(share[1] for share in shares)
