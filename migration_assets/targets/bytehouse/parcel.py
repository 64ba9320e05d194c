"""Appends checked rows exactly once, with an INSERT that ByteHouse commits whole or not at all."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from migration_assets.clickhouse.node import QuerySettings
from migration_assets.clickhouse.quoting import identifier
from migration_assets.model.manifest import Manifest
from migration_assets.model.partition import ShardPartition
from migration_assets.targets.bytehouse.placement import ByteHousePlacement
from migration_assets.targets.clickhouse.parcel import ClickHousePendingAppend, rows_among

COPY_SETTINGS: QuerySettings = {
    "insert_allow_materialized_columns": 1,
    "max_partitions_per_insert_block": 0,
}

LAST_INSERT = "toInt64(splitByChar('_', _part)[3])"


class ByteHousePendingAppend(ClickHousePendingAppend):
    _placement: ByteHousePlacement

    def deliver(self, skipping: Collection[ShardPartition] = ()) -> None:
        placement = self._placement
        if due := [
            shard_partition.partition
            for shard_partition in placement.shard_partitions(self._name)
            if shard_partition not in skipping
        ]:
            live = identifier(*placement.table.stored_in)
            with placement.writing:
                placement.tenant.execute(
                    f"INSERT INTO {live} {placement.copying(self._name, due)}",
                    {**placement.plan.query_settings, **COPY_SETTINGS},
                    heavy=True,
                    displacing=self._name.table,
                )

    def arrived(
        self, before: Mapping[ShardPartition, int], manifest: Manifest | None
    ) -> set[ShardPartition]:
        """The INSERT leaves this table full, so we have to look even if the export is gone."""
        shard_partitions = (
            super().arrived(before, manifest)
            if manifest
            else self._placement.shard_partitions(self._name)
        )
        return {
            shard_partition
            for shard_partition in shard_partitions
            if self._came_after(shard_partition, before.get(shard_partition, -1))
        }

    def _came_after(self, shard_partition: ShardPartition, insert: int) -> bool:
        """Equal rows that were there beforehand are somebody else's."""
        placement, ids = self._placement, [shard_partition.partition]
        own, live = (
            placement.reading(name, placement.plan.fields, final=False, instant=None)
            for name in (self._name, placement.table.stored_in)
        )
        newer = replace(live, conditions=(f"{LAST_INSERT} > {insert}",))
        wanted = f"{own.row_hash} AS _digest {own.rows_sql(ids)}"
        expected, found = rows_among(placement.tenant, wanted, newer, ids, own.settings)
        return expected == found
