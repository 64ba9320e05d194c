"""Reads the rows that batches name, through the same statements and encoding as a load."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow
from pyarrow import compute, parquet

from migration_assets.model.cdc import ChangedKeys, Departure
from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.errors import BadExportError
from migration_assets.model.manifest import Snapshot
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import TableName
from migration_assets.sources.base import ChangeLog, ExportOrder
from migration_assets.sources.engine import Engine
from migration_assets.sources.mysql.connection import Server
from migration_assets.sources.mysql.export import Export
from migration_assets.sources.mysql.index import Batch, TableIndex, batches_folder
from migration_assets.sources.mysql.reading import Reading
from migration_assets.sources.mysql.rows.arrays import of_bytes, of_texts
from migration_assets.sources.mysql.rows.batches import PARTITION, field, to_parquet
from migration_assets.sources.mysql.rows.selections import from_images, key_conditions, of_images
from migration_assets.sources.mysql.rows.values import key_on_target
from migration_assets.sources.mysql.tracking import Tracker
from migration_assets.staging.keys import folder

_ORPHAN_SECONDS = 6 * 3600


class MySqlChangeLog(ChangeLog):
    def __init__(
        self,
        server: Server,
        engine: Engine,
        states: Mapping[TableName, TableIndex],
        reading: Callable[[TablePlan], Reading],
        tracker: Callable[[], Tracker],
    ) -> None:
        self._server, self._engine, self._bucket = server, engine, engine.bucket
        self._states, self._reading, self._tracker = states, reading, tracker
        self._comparing = threading.Lock()

    def pending(self, plan: TablePlan, partition: str, position: str) -> int | None:
        batches = self._states[plan.name].batches_past(partition, position)
        return None if batches is None else sum(batch.keys[partition] for batch in batches)

    def export(
        self, plan: TablePlan, positions: Mapping[str, str], prefix: str
    ) -> tuple[ChangedKeys, Mapping[str, Snapshot]]:
        reading, state = self._reading(plan), self._states[plan.name]
        keys = self._keys(reading, state, positions)
        staged = self._stage_keys(reading, keys, prefix)
        pyarrow.default_memory_pool().release_unused()
        orders = {
            key: ExportOrder(Partition(key, key, 0, 0, ""), plan.row_route, prefix + folder(key))
            for key in positions
        }
        snapshots: dict[str, Snapshot] = {}
        with self._server.session(reading.layout.table.time_zone) as session:
            session.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT")
            if reading.layout.entry.skipped_changes:
                for key, order in orders.items():
                    batches = reversed(state.batches_past(key, positions[key]) or [])
                    images = (self._read(batch, [key]) for batch in batches)
                    export = Export(of_images(reading), self._engine, [order])
                    snapshots |= export.run_over(session, from_images(reading, images))
            else:
                conditions = key_conditions(reading.layout.locator, keys)
                export = Export(reading, self._engine, list(orders.values()))
                snapshots = export.run_over(
                    session, (reading.rows_sql(orders, c) for c in conditions)
                )
            session.rows("ROLLBACK")
        return staged, snapshots

    def compare_unchanged(
        self,
        plan: TablePlan,
        partition: str,
        position: str,
        prefix: str,
        on_target: Callable[[ChangedKeys], Checksum],
    ) -> Comparison | None:
        if self._server.settings.limits.concurrency < 2:
            return None  # The snapshot and the log each need a connection.
        reading = self._reading(plan)
        with self._comparing, self._server.session(reading.layout.table.time_zone) as session:
            session.is_reusable = False
            session.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT")
            # Only a later look knows every change that the snapshot shows.
            [state] = self._tracker().look([reading.layout])
            if not state.batches_past(partition, position):
                return None
            keys = self._keys(reading, state, {partition: position})
            found = on_target(self._stage_keys(reading, keys, prefix))
            whole, *changed = (
                reading.checksums(session, [partition], condition).get(partition, EMPTY)
                for condition in ("", *key_conditions(reading.layout.locator, keys))
            )
        return Comparison(whole - sum(changed, EMPTY), found)

    def forget(self, plan: TablePlan) -> None:
        """Another look's files stay, until they are too old to be named by any record."""
        applied, prefix = (
            {batch.file for batch in self._states[plan.name].batches},
            batches_folder(plan.name),
        )
        oldest = prefix + time.strftime("%Y%m%dT%H", time.gmtime(time.time() - _ORPHAN_SECONDS))
        keys = (file.key for file in self._bucket.files(prefix))
        self._bucket.delete(key for key in keys if key in applied or key < oldest)

    def departures(self) -> Sequence[Departure]:
        return self._tracker().departures()

    def bequeath(self, table: TableName, heir: TableName) -> None:
        self._tracker().bequeath(table, heir)

    def dismiss(self, table: TableName) -> None:
        self._bucket.delete(file.key for file in self._bucket.files(batches_folder(table)))
        self._tracker().dismiss(table)

    def _read(self, batch: Batch, ids: Sequence[str], names: list[str] | None = None) -> Any:
        body = pyarrow.BufferReader(self._bucket.get(batch.file) or b"")
        try:
            table = parquet.ParquetFile(body, page_checksum_verification=True).read(
                names, use_threads=False
            )
        except (pyarrow.ArrowException, OSError):
            url = self._bucket.location.url(batch.file)
            raise BadExportError(f"The batch {url} is missing or damaged.") from None
        return table.filter(compute.is_in(table[PARTITION], of_texts(ids)))

    def _keys(self, reading: Reading, state: TableIndex, positions: Mapping[str, str]) -> Any:
        names, wanted = list(map(field, reading.layout.locator)), defaultdict(list)
        for key, position in positions.items():
            for batch in state.batches_past(key, position) or ():
                wanted[batch.file].append(key)
        changes = pyarrow.concat_tables(
            self._read(batch, wanted[batch.file], [PARTITION, *names])
            for batch in state.batches
            if batch.file in wanted
        )
        if len(names) == 1:
            return pyarrow.table({names[0]: changes[names[0]].unique()})
        return changes.group_by(names, use_threads=False).aggregate([])

    def _stage_keys(self, reading: Reading, keys: Any, prefix: str) -> ChangedKeys:
        locator, arrays = reading.layout.locator, {}
        for number, column in enumerate(locator):
            values = keys[field(column)]
            if not column.is_integer:
                converted = [key_on_target(column, raw) for raw in values.to_pylist()]
                values = of_bytes(converted)
            arrays[f"k{number}"] = values
        self._bucket.put(f"{prefix}keys.parquet", to_parquet(pyarrow.table(arrays)))
        names = {column.source_name: column.target_name for column in reading.plan.columns}
        return ChangedKeys(f"{prefix}keys.parquet", tuple(names[c.name] for c in locator))
