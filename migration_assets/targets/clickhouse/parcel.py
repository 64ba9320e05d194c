"""Appends checked rows exactly once, whoever finishes the job."""

from collections.abc import Collection, Mapping

from migration_assets.clickhouse.checksum import Reading
from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.model.checksum import Checksum
from migration_assets.model.manifest import Manifest
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.table import TableName
from migration_assets.targets.base import PendingAppend
from migration_assets.targets.clickhouse.placement import Placement, StagedRows

SEALED_SUFFIX = "_sealed"
# A write is read back at once, so a profile must not let it return early.
WAIT_SETTINGS: QuerySettings = {"alter_sync": 1}
SPILL_SETTINGS: QuerySettings = {
    "max_bytes_before_external_group_by": 2**30,
    "max_bytes_before_external_sort": 2**30,
}


def drop_table(node: Node, name: TableName) -> None:
    """Stops whatever statement is using it, and returns once that has ended."""
    sql = f"DROP TABLE IF EXISTS {identifier(*name)} SYNC"
    node.execute(sql, {"max_table_size_to_drop": 0}, displacing=name.table)


def rename_table(node: Node, old: TableName, new: TableName) -> None:
    node.execute(f"RENAME TABLE {identifier(*old)} TO {identifier(*new)}", displacing=old.table)


def rows_among(
    node: Node,
    wanted: str,
    live: Reading,
    ids: Collection[str],
    settings: QuerySettings,
    displaced: str = "",
) -> tuple[Checksum, Checksum]:
    """The wanted rows, and those that the live table has. `wanted` selects their `_digest`."""
    aside = displaced and f" UNION ALL SELECT 0, digest FROM {displaced}"
    [row] = node.rows(
        "SELECT sum(_wanted), sum(_wanted * _digest), sum(_found), sum(_found * _digest) FROM ("
        "SELECT _digest, countIf(_is_wanted) AS _wanted, "
        "least(_wanted, countIf(NOT _is_wanted)) AS _found FROM ("
        f"SELECT 1 AS _is_wanted, {wanted} UNION ALL SELECT 0, {live.row_hash} {live.rows_sql(ids)}"
        f"{aside}) GROUP BY _digest)",
        {**settings, **SPILL_SETTINGS},
        heavy=True,
    )
    return Checksum(*row[:2]), Checksum(*row[2:])


class ClickHousePendingAppend(PendingAppend):
    def __init__(self, placement: Placement, name: TableName, token: str) -> None:
        self._placement, self._name, self.token = placement, name, token

    @property
    def name(self) -> TableName:
        return self._name

    def shard_partitions(self) -> dict[ShardPartition, PartitionState]:
        return self._placement.shard_partitions(self._name)

    def deliver(self, skipping: Collection[ShardPartition] = ()) -> None:
        table = self._placement.table
        live_name, own_name = identifier(*table.stored_in), identifier(*self._name)
        for shard_partition in self.shard_partitions().keys() - set(skipping):
            partition = f"PARTITION ID {literal(shard_partition.partition)}"
            # MOVE empties this table as it goes, but cannot reach a Replicated one.
            sql = f"ALTER TABLE {own_name} MOVE {partition} TO TABLE {live_name}"
            if table.engine.replicated:
                sql = f"ALTER TABLE {live_name} ATTACH {partition} FROM {own_name}"
            node = self._placement.nodes[shard_partition.shard]
            node.execute(sql, WAIT_SETTINGS, displacing=self._name.table)

    def drop(self) -> None:
        # The first shard's table marks the parcel as sealed, so it goes last.
        for node in reversed(self._placement.nodes):
            drop_table(node, self._name)

    def arrived(
        self, before: Mapping[ShardPartition, int], manifest: Manifest | None
    ) -> set[ShardPartition]:
        """After ATTACH, or if the server died inside MOVE, the rows are in both tables."""
        if manifest is None:
            return set()
        waiting = self.shard_partitions()
        live = self._placement.shard_partitions(
            self._placement.table.stored_in, {s.partition for s in waiting}
        )
        grown = [
            s for s, state in live.items() if state.blocks and state.blocks[1] > before.get(s, -1)
        ]
        return {
            shard_partition
            for shard_partition in grown
            if shard_partition in waiting and self._is_present(shard_partition, manifest)
        }

    def _is_present(self, shard_partition: ShardPartition, manifest: Manifest) -> bool:
        placement, ids = self._placement, [shard_partition.partition]
        rows = StagedRows(placement, [manifest])
        own, live = (
            placement.reading(name, manifest.fields, final=False, instant=None)
            for name in (self._name, placement.table.stored_in)
        )
        wanted = (
            f"{rows.row_hash} AS _digest FROM {rows.sql} WHERE _digest IN (SELECT {own.row_hash} "
            f"{own.rows_sql(ids)})"
        )
        expected, found = rows_among(
            placement.nodes[shard_partition.shard], wanted, live, ids, rows.settings, rows.displaced
        )
        return expected == found
