"""Reads a table's partitions and parts from system tables, and spreads rows over its shards."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate

from migration_assets.clickhouse.node import Node
from migration_assets.clickhouse.staged_files import StagingSql
from migration_assets.clickhouse.system_tables import read_partitions, read_parts
from migration_assets.clickhouse.topology import Shard, on_each
from migration_assets.model.partition import (
    PartitionState,
    Parts,
    ShardPartition,
    States,
)
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.targets.base import PendingAppend, Scratch
from migration_assets.targets.clickhouse.design import rows_must_meet, sorting_key_hash
from migration_assets.targets.clickhouse_family.live import FamilyTable
from migration_assets.targets.clickhouse_family.locks import PartitionLocks
from migration_assets.targets.clickhouse_family.placement import Placement, StagedRows


def read_partition_states(
    nodes: Sequence[Node], tables: Collection[Table], ids: Collection[str] | None = None
) -> dict[TableName, States]:
    """Lists the non-empty partitions of tables that have one shard on each of these nodes."""
    listings = on_each(nodes, lambda _, node: read_partitions(node, tables, ids))
    return {
        table.name: {
            ShardPartition(key, shard): PartitionState(
                found.partition.rows,
                found.edits if table.merges_change_rows else found.partition.version,
                found.blocks,
                found.is_mutated,
            )
            for shard, listing in enumerate(listings)
            for key, found in listing[table.stored_in].items()
        }
        for table in tables
    }


class ClickHousePlacement(Placement):
    """A table whose loads go to each shard's first replica. Replication does the rest."""

    wide_date_remedy = "Upgrade it to 26.7."
    read_back_remedy = "If the target's address leads to several replicas, give the address of one."

    def __init__(self, plan: TablePlan, shards: Sequence[Shard], staging: StagingSql) -> None:
        super().__init__(plan, [shard.replicas[0] for shard in shards], staging)
        self._bounds = [0, *accumulate(shard.weight for shard in shards)]

    def shard_partitions(self, name: TableName, ids: Collection[str] | None = None) -> States:
        table = replace(self.table, stored_in=name)
        return read_partition_states(self.nodes, [table], ids)[table.name]

    def shard_condition(self, shard: int, rows: StagedRows) -> str:
        """Applies Distributed's rule: the key as an unsigned number, modulo the total weight."""
        if len(self.nodes) == 1:
            return "1"
        key, bounds = self.table.shard_by, self._bounds
        if not key or key.startswith("rand"):
            # Each shard picks its rows by itself, so a random key must become a repeatable one.
            key = sorting_key_hash(self.table) if rows_must_meet(self.table) else ""
        number = f"reinterpretAsUInt64({rows.evaluate(key)})" if key else rows.row_hash
        return f"{number} % {bounds[-1]} BETWEEN {bounds[shard]} AND {bounds[shard + 1] - 1}"


class ClickHouseTable(FamilyTable):
    """A live table that takes parts by linking them, so that their hashes prove a write."""

    def __init__(self, placement: Placement, locks: PartitionLocks) -> None:
        super().__init__(placement, locks)
        self.has_part_hashes = placement.table.engine.has_parts

    def parts(
        self, ids: Collection[str], staged: Scratch | PendingAppend | None = None
    ) -> tuple[Parts, Parts]:
        live: Parts = {}
        theirs: Parts = {}
        if self.has_part_hashes and ids:
            names = [self._name, staged.name] if staged else [self._name]
            listings = on_each(self._nodes, lambda _, node: read_parts(node, names, ids))
            for shard, listing in enumerate(listings):
                for (table, key), parts in listing.items():
                    (live if table == self._name else theirs)[ShardPartition(key, shard)] = parts
        return live, theirs
