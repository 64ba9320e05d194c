"""Loads exports into a private table, and copies its partitions over the live ones.

The private table has no unique key and no TTL, so it holds every row that was loaded.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from migration_assets.clickhouse.node import QuerySettings
from migration_assets.clickhouse.quoting import identifier, literal, literals
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.manifest import Field
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.table import TableName
from migration_assets.targets.base import PendingAppend
from migration_assets.targets.bytehouse.definition import PLAIN, create_sql, unique_key
from migration_assets.targets.bytehouse.parcel import (
    COPY_SETTINGS,
    LAST_INSERT,
    ByteHousePendingAppend,
)
from migration_assets.targets.bytehouse.placement import ByteHousePlacement
from migration_assets.targets.clickhouse.parcel import SEALED_SUFFIX, SPILL_SETTINGS
from migration_assets.targets.clickhouse.scratch import ClickHouseScratch

_KEY_SETTINGS = ("allow_nullable_key",)
_CHANGED = "a table changed just before the overwrite"


class ByteHouseScratch(ClickHouseScratch):
    _placement: ByteHousePlacement

    def create(self, comment: str) -> None:
        live = self._placement.table
        twin = replace(
            live,
            stored_in=self.name,
            engine=PLAIN,
            elements=(),
            ttl="",
            settings={name: live.settings[name] for name in _KEY_SETTINGS if name in live.settings},
            comment=comment,
        )
        self._needs_drop = True
        self._placement.tenant.execute(create_sql(twin))
        self.exists = True

    def _attach(
        self, origin: TableName, shard_partitions: Mapping[ShardPartition, PartitionState]
    ) -> None:
        if ids := {shard_partition.partition for shard_partition in shard_partitions}:
            self._write(f"INSERT INTO {self._sql_name} {self._placement.copying(origin, ids)}")

    def checksums(
        self, fields: Sequence[Field], *, final: bool, instant: int | None = None
    ) -> dict[ShardPartition, Checksum]:
        """Settled, a key counts once. Which of its rows stands for it cannot hide the loss."""
        key = ", ".join(key_items(unique_key(self._placement.table)))
        if not (final and key):
            return super().checksums(fields, final=False, instant=instant)
        reading = self._placement.reading(self.name, fields, final=False, instant=instant)
        rows = self._placement.tenant.rows(
            "SELECT _partition, count(), sum(_digest) FROM (SELECT _partition_id AS _partition, "
            f"min({reading.row_hash}) AS _digest "
            f"{reading.rows_sql({key.partition for key in self.shard_partitions()})} "
            f"GROUP BY _partition_id, {key}) GROUP BY _partition",
            {**reading.settings, **SPILL_SETTINGS},
            heavy=True,
        )
        return {ShardPartition(partition, 0): Checksum(*sums) for partition, *sums in rows}

    def publish(
        self,
        staged: Mapping[ShardPartition, PartitionState],
        live: Mapping[ShardPartition, PartitionState],
    ) -> None:
        """Reads this table even to empty a partition, so it fails once a newer run drops it."""
        placement, ids = (
            self._placement,
            {shard_partition.partition for shard_partition in (*staged, *live)},
        )
        table, chosen = placement.table, ""
        if table.partition_by:
            values = placement.partition_values.read(self.name, ids)
            values |= placement.partition_values.read(table.stored_in, ids - values.keys())
            # Without PARTITION, the statement would replace the whole table.
            if not values:
                return
            chosen = f" PARTITION ({', '.join(values[key] for key in sorted(values))})"
        elif not ids:
            return
        try:
            with placement.writing:
                self._write(
                    f"INSERT OVERWRITE TABLE {identifier(*table.stored_in)}{chosen} "
                    f"{placement.copying(self.name, ids)} AND {self._guard(ids, staged, live)}"
                )
        except MigrationError as error:
            if f"{_CHANGED}:" in str(error) or str(error).endswith(_CHANGED):
                raise TransientError(
                    f"Others keep inserting into {table.name}, or its scratch table has lost rows."
                ) from None
            raise

    def seal(self) -> PendingAppend:
        super().seal()
        sealed = TableName(self.name.database, self.name.table + SEALED_SUFFIX)
        return ByteHousePendingAppend(self._placement, sealed, self.token)

    def _guard(
        self,
        ids: Collection[str],
        staged: Mapping[ShardPartition, PartitionState],
        live: Mapping[ShardPartition, PartitionState],
    ) -> str:
        """Returns a condition that fails its statement if either table is not as last seen."""
        known = " OR ".join(
            f"(_partition_id = {literal(shard_partition.partition)} "
            f"AND {LAST_INSERT} <= {state.blocks[1]})"
            for shard_partition, state in live.items()
            if state.blocks
        )
        chosen, table = f"_partition_id IN {literals(ids)}", self._placement.table.stored_in
        inserted = f"SELECT count() FROM {identifier(*table)} WHERE {chosen} AND NOT ({known or 0})"
        loaded = f"SELECT count() FROM {self._sql_name} WHERE {chosen}"
        rows = sum(state.rows for state in staged.values())
        has_changed = f"({inserted}) > 0 OR ({loaded}) != {rows}"
        return f"(SELECT throwIf({has_changed}, {literal(_CHANGED)})) = 0"

    def _write(self, sql: str) -> None:
        settings: QuerySettings = {**self._placement.plan.query_settings, **COPY_SETTINGS}
        self._placement.tenant.execute(sql, settings, heavy=True, displacing=self.token)
