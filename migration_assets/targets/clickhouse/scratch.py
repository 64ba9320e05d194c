"""Loads exports into a private table, and swaps its partitions into the live one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from migration_assets.clickhouse.checksum import FINAL_SETTINGS, Reading
from migration_assets.clickhouse.definition import storage_sql
from migration_assets.clickhouse.node import Node, QuerySettings
from migration_assets.clickhouse.quoting import identifier, literal
from migration_assets.clickhouse.topology import on_each
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import (
    AccessError,
    BadExportError,
    CancelledError,
    MigrationError,
    TransientError,
)
from migration_assets.model.manifest import Field, Manifest, Route
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.model.table import TableName
from migration_assets.model.transforms import Batch
from migration_assets.targets.base import PendingAppend, Scratch
from migration_assets.targets.clickhouse.parcel import (
    SEALED_SUFFIX,
    SPILL_SETTINGS,
    WAIT_SETTINGS,
    ClickHousePendingAppend,
    drop_table,
    rename_table,
)
from migration_assets.targets.clickhouse.placement import Placement, StagedRows

# With no merges, the rows stay as they were loaded until they have been checked.
_FROZEN = {
    "max_bytes_to_merge_at_max_space_in_pool": "0",
    "max_number_of_merges_with_ttl_in_pool": "0",
    "parts_to_delay_insert": "1000000",
    "parts_to_throw_insert": "1000000",
    "max_parts_in_total": "1000000",
}
LOAD_SETTINGS: QuerySettings = {
    "insert_allow_materialized_columns": 1,
    "max_partitions_per_insert_block": 0,
    "deduplicate_insert": "disable",
}
_IN_ORDER: QuerySettings = {
    "max_threads": 1,
    "max_insert_threads": 1,
    "parallelize_output_from_storages": 0,
    "input_format_parquet_preserve_order": 1,
}
# A Replicated table skips a part that hashes like one that it attached lately. The hash covers
# the part's UUID, so with one no two deliveries are alike.
_UNIQUE_PARTS = {"assign_part_uuids": "1"}
_FROM_EMPTY = "allow_replace_partition_from_empty_source"
_SWAP_SETTINGS: QuerySettings = {**WAIT_SETTINGS, "max_partition_size_to_drop": 0}


STRICT_BATCHES = "use_strict_insert_block_limits"


def batch_settings(batch: Batch) -> QuerySettings:
    """A block is written as soon as it reaches either limit."""
    limits = {"max_insert_block_size_rows": batch.rows, "max_insert_block_size_bytes": batch.bytes}
    given = {name: limit for name, limit in limits.items() if limit}
    return {**given, STRICT_BATCHES: 1} if given else {}


class ClickHouseScratch(Scratch):
    def __init__(self, placement: Placement, name: TableName) -> None:
        self._placement, self.name, self.token = placement, name, name.table
        self._sql_name = identifier(*name)
        self.comment = ""
        self.exists = False
        self._needs_drop = False
        # Nothing merges or expires here, so each slot must go on showing at least these.
        self._least_rows = Counter[ShardPartition]()

    def create(self, comment: str) -> None:
        live, self.comment = self._placement.table, comment
        # A table without parts will be exchanged for the live one, so it must be its twin.
        plan, settings = self._placement.plan, live.settings | _FROZEN
        if plan.mode is Mode.APPEND or plan.row_key:
            settings |= _UNIQUE_PARTS
        frozen = replace(live, settings=settings, comment=comment)
        storage = storage_sql(frozen if live.engine.has_parts else live, str(live.engine))
        sql = f"CREATE TABLE {self._sql_name} AS {identifier(*live.stored_in)} {storage}"
        self._needs_drop = True
        self._on_each(lambda _, node: node.execute(sql))
        self.exists = True
        # Rows from before a constraint was added need not satisfy it, on the source or here.
        if plan.waived_constraints:
            drops = (f"DROP CONSTRAINT IF EXISTS {identifier(n)}" for n in plan.waived_constraints)
            alter = f"ALTER TABLE {self._sql_name} {', '.join(drops)}"
            self._on_each(lambda _, node: node.execute(alter))

    def drop(self) -> None:
        if self._needs_drop:
            self.exists = False
            self._on_each(lambda _, node: drop_table(node, self.name))
            self._needs_drop = False

    def load(self, manifests: Sequence[Manifest]) -> None:
        alike = defaultdict(list)
        for manifest in manifests:
            if manifest.route is Route.PARTS:
                self._restore(manifest)
            elif manifest.rows_in_files:
                layout = manifest.route, manifest.has_row_hashes, manifest.plain
                alike[layout, manifest.fields].append(manifest)
        for group in alike.values():
            self._load_rows(StagedRows(self._placement, group))

    def link_live(self, shard_partitions: Mapping[ShardPartition, PartitionState]) -> None:
        self._attach(self._placement.table.stored_in, shard_partitions)

    def insert_from(self, rows: Reading, ids: Collection[str], columns: Sequence[str]) -> None:
        """Copies these columns from another table of the same keys, in the order of its rows."""
        names = ", ".join(map(identifier, columns))
        sql = f"INSERT INTO {self._sql_name} ({names}) SELECT {names} {rows.rows_sql(ids)}"
        settings = {**rows.settings, **FINAL_SETTINGS, **LOAD_SETTINGS, **_IN_ORDER}
        self._on_each(
            lambda _, node: node.execute(sql, settings, heavy=True, displacing=self.token)
        )

    def expect_more(self, rows: Mapping[ShardPartition, int]) -> None:
        """Notes that rows were added, so that `slots` raises if it does not find them."""
        self._least_rows.update(rows)

    def load_additions(self, manifest: Manifest, previous: Manifest) -> None:
        new, old = StagedRows(self._placement, [manifest]), StagedRows(self._placement, [previous])
        aliases = [f"_v{index}" for index in range(len(new.converted))]
        values = ", ".join(map("{} AS {}".format, new.converted.values(), aliases))
        self._insert(
            new,
            lambda where: (
                f"SELECT {', '.join(aliases)} FROM (SELECT {values}, {new.row_hash} AS _digest, "
                f"row_number() OVER (PARTITION BY _digest) AS _copy FROM {new.sql} WHERE {where}"
                f") AS _new LEFT JOIN (SELECT {old.row_hash} AS _digest, count() AS _copies "
                f"FROM {old.sql} GROUP BY _digest) AS _old USING _digest WHERE _copy > _copies"
            ),
            {**old.settings, **SPILL_SETTINGS},
        )

    def checksums(
        self, fields: Sequence[Field], *, final: bool, instant: int | None = None
    ) -> dict[ShardPartition, Checksum]:
        reading = self._placement.reading(self.name, fields, final=final, instant=instant)
        ids = {shard_partition.partition for shard_partition in self.shard_partitions()}
        return self._placement.checksums(reading, ids)

    def shard_partitions(
        self, ids: Collection[str] | None = None
    ) -> dict[ShardPartition, PartitionState]:
        found = self._placement.shard_partitions(self.name, ids)
        rows = Counter({shard_partition: state.rows for shard_partition, state in found.items()})
        if any(
            ids is None or shard_partition.partition in ids
            for shard_partition in self._least_rows - rows
        ):
            raise self._lost_rows()
        self._least_rows |= rows
        return found

    def absorb(self, other: Scratch) -> None:
        table, theirs = self._placement.table, own_scratch(other)
        if table.engine.has_parts:
            self._attach(theirs.name, theirs.shard_partitions())
        else:
            rows = self._placement.reading(theirs.name, (), final=False, instant=None)
            self.insert_from(rows, (), [column.name for column in table.stored_columns])
        theirs.drop()

    def take(
        self, other: "ClickHouseScratch", shard_partitions: Collection[ShardPartition]
    ) -> None:
        """Replaces these slots with the other's, which may be empty."""
        theirs = other.shard_partitions()
        self._replace(
            self._sql_name, other.name, theirs.keys() & set(shard_partitions), shard_partitions
        )
        for shard_partition in shard_partitions:
            self._least_rows[shard_partition] = (
                theirs[shard_partition].rows if shard_partition in theirs else 0
            )

    def publish(
        self,
        staged: Mapping[ShardPartition, PartitionState],
        live: Mapping[ShardPartition, PartitionState],
    ) -> None:
        table = self._placement.table
        if table.engine.has_parts:
            self._replace(identifier(*table.stored_in), self.name, staged, live)
            return
        self._least_rows.clear()
        for shard_partition in {*staged, *live}:
            sql = f"EXCHANGE TABLES {self._sql_name} AND {identifier(*table.stored_in)}"
            self._placement.nodes[shard_partition.shard].execute(sql, displacing=self.token)

    def add_to_live(self, shard_partitions: Collection[ShardPartition]) -> None:
        live = identifier(*self._placement.table.stored_in)
        self._alter(live, shard_partitions, f"ATTACH $partition FROM {self._sql_name}")

    def seal(self) -> PendingAppend:
        sealed = TableName(self.name.database, self.name.table + SEALED_SUFFIX)
        # From the first rename on, any shard's table may be the only copy of promised rows.
        self._needs_drop = False
        for node in self._placement.nodes:
            rename_table(node, self.name, sealed)
        return ClickHousePendingAppend(self._placement, sealed, self.token)

    def _attach(
        self, origin: TableName, shard_partitions: Mapping[ShardPartition, PartitionState]
    ) -> None:
        self._alter(
            self._sql_name, shard_partitions, f"ATTACH $partition FROM {identifier(*origin)}"
        )
        if origin != self._placement.table.stored_in:  # A live table's parts may have merged.
            self.expect_more(
                {shard_partition: state.rows for shard_partition, state in shard_partitions.items()}
            )

    def _replace(
        self,
        table: str,
        origin: TableName,
        filled: Collection[ShardPartition],
        others: Collection[ShardPartition],
    ) -> None:
        """Only the other slots may be replaced from nothing."""
        command = f"REPLACE $partition FROM {identifier(*origin)}"
        try:
            self._alter(table, filled, command)
        except MigrationError as error:
            if _FROM_EMPTY in str(error):
                raise self._lost_rows() from None
            raise
        self._alter(table, set(others) - set(filled), command, empties=True)

    def _lost_rows(self) -> TransientError:
        return TransientError(
            f"The scratch table of {self._placement.table.name} no longer shows the rows that "
            "were loaded into it, so it was not published. "
            f"{self._placement.read_back_remedy}"
        )

    def _alter(
        self,
        table: str,
        shard_partitions: Collection[ShardPartition],
        command: str,
        *,
        empties: bool = False,
    ) -> None:
        def alter(shard: int, node: Node) -> None:
            commands = [
                command.replace(
                    "$partition", f"PARTITION ID {literal(shard_partition.partition)}", 1
                )
                for shard_partition in sorted(shard_partitions)
                if shard_partition.shard == shard
            ]
            if commands:
                node.execute(
                    f"ALTER TABLE {table} {', '.join(commands)}",
                    {**_SWAP_SETTINGS, _FROM_EMPTY: int(empties)},
                    displacing=self.token,
                )

        self._on_each(alter)

    def _load_rows(self, rows: StagedRows) -> None:
        values = ", ".join(rows.converted.values())
        self._insert(rows, lambda where: f"SELECT {values} FROM {rows.sql} WHERE {where}")

    def _restore(self, manifest: Manifest) -> None:
        # Each source shard has a backup of its own, marked by this file.
        backups = [
            f.key.removesuffix("/.backup") for f in manifest.files if f.key.endswith("/.backup")
        ]
        for backup in backups:
            self._read_staged(
                self._placement.nodes[0],
                f"RESTORE TABLE {identifier(*manifest.stored_in)} AS {self._sql_name} "
                f"FROM {self._placement.staging.backup(backup)} SETTINGS create_table = false, "
                "create_database = false, allow_different_table_def = 1, "
                "allow_non_empty_tables = 1",
                self._placement.plan.query_settings,
            )

    def _insert(
        self, rows: StagedRows, select: Callable[[str], str], extra: QuerySettings | None = None
    ) -> None:
        rows.refuse_conversion_errors()
        settings = {**(extra or {}), **rows.settings, **LOAD_SETTINGS}
        settings |= batch_settings(self._placement.plan.batch)
        if self._placement.plan.keeps_unmerged:
            settings |= _IN_ORDER
        insert = f"INSERT INTO {self._sql_name} ({', '.join(map(identifier, rows.converted))})"
        self._on_each(
            lambda shard, node: self._read_staged(
                node, f"{insert} {select(self._placement.shard_condition(shard, rows))}", settings
            )
        )

    def _read_staged(self, node: Node, sql: str, settings: QuerySettings) -> None:
        try:
            node.execute(sql, settings, heavy=True, displacing=self.token)
        except (AccessError, CancelledError, TransientError):
            raise
        except MigrationError as error:
            raise BadExportError(f"The staged files did not load. {error}") from None

    def _on_each(self, work: Callable[[int, Node], None]) -> None:
        on_each(self._placement.nodes, work)


def own_scratch(scratch: Scratch) -> ClickHouseScratch:
    """Narrows the type of a scratch table that this target made."""
    if not isinstance(scratch, ClickHouseScratch):
        raise TypeError(scratch)
    return scratch
