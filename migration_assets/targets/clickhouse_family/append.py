"""Appends checked rows exactly once, whichever run finishes the job."""

from collections.abc import Collection, Mapping

from migration_assets.clickhouse.checksum import Reading
from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.model.checksum import Checksum
from migration_assets.model.manifest import Manifest
from migration_assets.model.partition import ShardPartition, States, ids_of
from migration_assets.model.table import TableName
from migration_assets.targets.base import PendingAppend
from migration_assets.targets.clickhouse_family.ddl import drop_table
from migration_assets.targets.clickhouse_family.placement import (
    SPILL_SETTINGS,
    Placement,
    StagedRows,
)

# Ends the name of a pending append's table. Earlier releases left such tables, so it must stay.
PENDING_SUFFIX = "_sealed"


def rows_among(
    node: Node,
    wanted: str,
    live: Reading,
    ids: Collection[str],
    settings: QuerySettings,
    displaced: str = "",
) -> tuple[Checksum, Checksum]:
    """Computes the checksum of the wanted rows, and of those that the live table has.

    `wanted` is the end of a SELECT that gives each row's hash as `_digest`.
    """
    also = displaced and f" UNION ALL SELECT 0, digest FROM {displaced}"
    [row] = node.rows(
        "SELECT sum(_wanted), sum(_wanted * _digest), sum(_found), sum(_found * _digest) FROM ("
        "SELECT _digest, countIf(_is_wanted) AS _wanted, "
        "least(_wanted, countIf(NOT _is_wanted)) AS _found FROM ("
        f"SELECT 1 AS _is_wanted, {wanted} UNION ALL SELECT 0, {live.row_hash} {live.rows_sql(ids)}"
        f"{also}) GROUP BY _digest)",
        {**settings, **SPILL_SETTINGS},
        heavy=True,
    )
    return Checksum(*row[:2]), Checksum(*row[2:])


class FamilyPendingAppend(PendingAppend):
    """A renamed scratch table. Each member of the family has its own way to deliver it."""

    def __init__(self, placement: Placement, name: TableName, token: str) -> None:
        self._placement, self.name, self.token = placement, name, token
        self.is_dropped = False

    def shard_partitions(self) -> States:
        return self._placement.shard_partitions(self.name)

    def drop(self) -> None:
        # The first shard's table marks the append as pending, so it goes last.
        for node in reversed(self._placement.nodes):
            drop_table(node, self.name)
        self.is_dropped = True

    def arrived(
        self, before: Mapping[ShardPartition, int], manifest: Manifest | None
    ) -> set[ShardPartition]:
        if manifest is None:
            return set()
        waiting = self.shard_partitions()
        live = self._placement.shard_partitions(self._placement.live, ids_of(waiting))
        grown = [k for k, now in live.items() if now.blocks and now.blocks[1] > before.get(k, -1)]
        return {key for key in grown if key in waiting and self._is_present(key, manifest)}

    def _is_present(self, key: ShardPartition, manifest: Manifest) -> bool:
        placement, ids = self._placement, [key.partition]
        rows = StagedRows(placement, [manifest])
        own = placement.reading(self.name, manifest.fields, final=False)
        live = placement.reading(placement.live, manifest.fields, final=False)
        wanted = (
            f"{rows.row_hash} AS _digest FROM {rows.sql} "
            f"WHERE _digest IN (SELECT {own.row_hash} {own.rows_sql(ids)})"
        )
        node = placement.nodes[key.shard]
        expected, found = rows_among(node, wanted, live, ids, rows.settings, rows.displaced)
        return expected == found
