"""Loads exports into a private table, and copies its partitions over the live ones.

The private table has no unique key and no TTL, so it holds every row that was loaded.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from migration_assets.clickhouse.quoting import identifier
from migration_assets.clickhouse.sql_text import key_items
from migration_assets.clickhouse.transports import QuerySettings
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Field
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.table import TableName
from migration_assets.targets.base import Parcel, Scratch
from migration_assets.targets.bytehouse.definition import PLAIN, create_sql, unique_key
from migration_assets.targets.bytehouse.parcel import COPY_SETTINGS, ByteHouseParcel
from migration_assets.targets.bytehouse.placement import ByteHousePlacement
from migration_assets.targets.clickhouse.parcel import SEALED_SUFFIX, SPILL_SETTINGS
from migration_assets.targets.clickhouse.scratch import ClickHouseScratch

_KEY_SETTINGS = ("allow_nullable_key",)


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

    def link_live(self, partition: str) -> None:
        self._copy_in(self._placement.table.stored_in, [partition])

    def absorb(self, other: Scratch) -> None:
        if not isinstance(other, ByteHouseScratch):
            raise TypeError(other)
        self._copy_in(other.name, None)
        other.drop()

    def fingerprints(
        self, fields: Sequence[Field], *, settled: bool, instant: int | None = None
    ) -> dict[Slot, Fingerprint]:
        """Settled, a key counts once. Which of its rows stands for it cannot hide the loss."""
        key = ", ".join(key_items(unique_key(self._placement.table)))
        if not (settled and key):
            return super().fingerprints(fields, settled=False, instant=instant)
        reading = self._placement.reading(self.name, fields, settled=False, instant=instant)
        rows = self._placement.tenant.rows(
            "SELECT _partition, count(), sum(_digest) FROM (SELECT _partition_id AS _partition, "
            f"min({reading.digest}) AS _digest "
            f"{reading.rows_sql({slot.partition for slot in self.slots()})} "
            f"GROUP BY _partition_id, {key}) GROUP BY _partition",
            {**reading.settings, **SPILL_SETTINGS},
            heavy=True,
        )
        return {Slot(partition, 0): Fingerprint(*sums) for partition, *sums in rows}

    def publish(self, slots: Collection[Slot]) -> None:
        """Reads this table even to empty a partition, so it fails once a newer run drops it."""
        placement, ids = self._placement, {slot.partition for slot in slots}
        live, staged = placement.table, self.slots(ids)
        judged, chosen = placement.slots(live.stored_in, ids), ""
        if live.partition_by:
            values = placement.partition_values.read(self.name, ids)
            values |= placement.partition_values.read(live.stored_in, ids - values.keys())
            # Without PARTITION, the statement would replace the whole table.
            if not values:
                return
            chosen = f" PARTITION ({', '.join(values[key] for key in sorted(values))})"
        elif not ids:
            return
        with placement.writing:
            # The queue may have been long, and what others inserted meanwhile would be lost.
            if _last_inserts(placement.slots(live.stored_in, ids)) - _last_inserts(judged):
                raise TransientError(f"Others keep inserting into {live.name}.")
            self._write(
                f"INSERT OVERWRITE TABLE {identifier(*live.stored_in)}{chosen} "
                f"{placement.copying(self.name, ids)}"
            )
        self._refuse_shortfall({slot: state.rows for slot, state in staged.items()})

    def seal(self) -> Parcel:
        super().seal()
        sealed = TableName(self.name.database, self.name.table + SEALED_SUFFIX)
        return ByteHouseParcel(self._placement, sealed, self.token)

    def _refuse_shortfall(self, staged: dict[Slot, int]) -> None:
        """INSERT OVERWRITE silently drops rows that it does not take for the named partitions'."""
        table = self._placement.table
        live = self._placement.slots(table.stored_in, {slot.partition for slot in staged})
        for slot, rows in staged.items():
            found = live[slot].rows if slot in live else 0
            if found < rows and (found or not table.ttl):
                raise MigrationError(
                    f"INSERT OVERWRITE left {found:,} of {rows:,} rows in partition "
                    f"{slot.partition} of {table.name}. If nobody else deleted them, give the "
                    "table a `partition_by` of integers or dates."
                )

    def _copy_in(self, origin: TableName, ids: Collection[str] | None) -> None:
        self._write(f"INSERT INTO {self._sql_name} {self._placement.copying(origin, ids)}")

    def _write(self, sql: str) -> None:
        settings: QuerySettings = {**self._placement.plan.query_settings, **COPY_SETTINGS}
        self._placement.tenant.execute(sql, settings, heavy=True, displacing=self.token)


def _last_inserts(slots: dict[Slot, SlotState]) -> set[tuple[Slot, int]]:
    return {(slot, state.blocks[1]) for slot, state in slots.items() if state.blocks}
