"""Lists parts for a read-back, and keeps copies of rows that a refresh removes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from migration_assets.clickhouse.checksum import FINAL_SETTINGS, Reading
from migration_assets.clickhouse.determinism import is_stable
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.system_tables import read_parts
from migration_assets.clickhouse.topology import on_each
from migration_assets.model.cdc import SIGN, VERSION
from migration_assets.model.checksum import Checksum, total
from migration_assets.model.partition import WHOLE_TABLE, Parts, ShardPartition
from migration_assets.model.table import Column, TableName
from migration_assets.targets.base import PendingAppend, Publisher, Scratch
from migration_assets.targets.clickhouse.claims import PartitionLocks
from migration_assets.targets.clickhouse.parcel import ClickHousePendingAppend, drop_table
from migration_assets.targets.clickhouse.placement import Placement
from migration_assets.targets.clickhouse.scratch import ClickHouseScratch, own_scratch

_COPY_COMMENT = "Rows that a refresh removed, kept for `migration-assets restore`."


class ClickHousePublisher(Publisher):
    def __init__(self, placement: Placement, locks: PartitionLocks) -> None:
        self._placement, self._locks = placement, locks
        self._plan, self._live = placement.plan, placement.table.stored_in
        self.has_part_hashes = placement.links_parts and placement.table.engine.has_parts
        self.read_back_remedy = placement.read_back_remedy
        self._stable_defaults: dict[str, bool] = {}

    def parts(
        self, ids: Collection[str], staged: Scratch | PendingAppend | None = None
    ) -> tuple[Parts, Parts]:
        if not (self.has_part_hashes and ids):
            return {}, {}
        other = (
            staged.name if isinstance(staged, ClickHouseScratch | ClickHousePendingAppend) else None
        )
        names = [self._live, *filter(None, [other])]
        listings = on_each(self._placement.nodes, lambda _, node: read_parts(node, names, ids))
        live, theirs = (
            {
                ShardPartition(key, shard): parts
                for shard, listing in enumerate(listings)
                for (table, key), parts in listing.items()
                if table == name
            }
            for name in (self._live, other)
        )
        return live, theirs

    def has_stable_default(self, column: Column) -> bool:
        if column.default and column.name not in self._stable_defaults:
            # A query cannot read an EPHEMERAL column, so a default that uses one is not stable.
            readable = (c for c in self._plan.target.columns if c.default_kind != "EPHEMERAL")
            table = replace(self._plan.target, columns=tuple(readable))
            self._stable_defaults[column.name] = is_stable(
                self._placement.nodes[0], table, column.default
            )
        return self._stable_defaults.get(column.name, True)

    def filled_columns(
        self, columns: Sequence[Column], ids: Collection[str], batch: Scratch | None
    ) -> dict[str, list[str]]:
        rows = self._rows(self._live)
        if batch:
            tombstones = self._rows(own_scratch(batch).name)
            rows = replace(tombstones, conditions=(f"{SIGN} < 0",), final=False)
        key = "_partition_id" if self._plan.target.engine.has_parts else literal(WHOLE_TABLE)
        tests = ", ".join(f"max({_differs_from_default(column)})" for column in columns)
        sql = f"SELECT {key} AS _id, {tests} {rows.rows_sql(ids)} GROUP BY _id"
        found = defaultdict[str, set[str]](set)
        for share in on_each(
            self._placement.nodes, lambda _, node: node.rows(sql, FINAL_SETTINGS, heavy=True)
        ):
            for partition, *flags in share:
                found[partition] |= {c.name for c, flag in zip(columns, flags, strict=True) if flag}
        return {partition: sorted(names) for partition, names in found.items() if names}

    def keep_copy(self, ids: Collection[str], until: float) -> tuple[TableName, Checksum]:
        name = self._locks.new_copy_name(self._live, until)
        copy = self._locks.new_scratch(self._placement, name)
        copy.create(_COPY_COMMENT)
        columns = [column.name for column in self._plan.target.stored_columns]
        copy.insert_from(self._rows(self._live), ids, columns)
        return name, total(copy.checksums(self._plan.written, final=True).values())

    def load_copy(self, scratch: Scratch, copy: TableName, columns: Collection[str]) -> None:
        ids = {
            shard_partition.partition for shard_partition in self._placement.shard_partitions(copy)
        }
        own_scratch(scratch).insert_from(self._rows(copy), ids, self._unversioned(columns))

    def overlay_live(self, scratch: Scratch, partition: str) -> None:
        # Among rows of one version, the engine keeps the last that was inserted.
        columns = self._unversioned([c.name for c in self._plan.target.stored_columns])
        own_scratch(scratch).insert_from(self._rows(self._live), [partition], columns)

    def drop_copy(self, copy: TableName) -> None:
        on_each(self._placement.nodes, lambda _, node: drop_table(node, copy))

    def _unversioned(self, columns: Collection[str]) -> list[str]:
        """The scratch table gives its rows a new version."""
        return [name for name in columns if not (self._plan.source.syncs_rows and name == VERSION)]

    def _rows(self, table: TableName) -> Reading:
        """Every stored row. Under `sync: rows`, only the live ones."""
        is_versioned = self._plan.source.syncs_rows
        return self._placement.reading(table, (), final=is_versioned, instant=None)


def _differs_from_default(column: Column) -> str:
    kind = literal(column.type)
    default = f"CAST({column.default}\n, {kind})"
    if not column.default:
        default = f"defaultValueOfTypeName({kind})"
    # As text, NULL equals NULL and NaN equals NaN.
    return f"toString(tuple({identifier(column.name)})) != toString(tuple({default}))"
