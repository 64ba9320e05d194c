"""Keeps a failed `verify` from being lost under a batch, whose check covers only its own rows."""

from collections.abc import Collection, Iterable, Iterator

import dagster as dg
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus

from migration_assets.model.outcome import Failed, Imported, Outcome
from migration_assets.model.table import TableName
from migration_assets.orchestration.project import Project

# More than can fail in the time of one batch.
_MOST_FAILURES = 200
_MESSAGE = "A check failed while a batch was under way, so the partition will be compared."


class Verdicts:
    def __init__(
        self, project: Project, instance: dg.DagsterInstance, tables: Collection[TableName]
    ) -> None:
        self._storage = instance.event_log_storage
        self._keys = {
            table: dg.AssetCheckKey(project.keys.import_key(table), "checksum")
            for table in filter(project.syncs_rows, tables)
        }
        self._known = self._failures()

    def upheld_through(self, batch: Iterable[list[Outcome]]) -> Iterator[list[Outcome]]:
        patches: list[Outcome] = []
        for outcomes in batch:
            yield outcomes
            patches += [done for done in outcomes if isinstance(done, Imported) and done.patch]
        yield self.overruled(patches)

    def overruled(self, recorded: Iterable[Outcome]) -> list[Outcome]:
        """Fails again what was patched, and has failed since the last call."""
        before, self._known = self._known, self._failures()
        new = {(table, key) for _, table, key in self._known - before}
        return [
            Failed(done.plan.name, (done.partition,), _MESSAGE)
            for done in recorded
            if isinstance(done, Imported)
            and done.patch
            and (done.plan.name, done.partition.key) in new
        ]

    def _failures(self) -> set[tuple[int, TableName, str | None]]:
        return {
            (record.id, table, record.partition)
            for table, key in self._keys.items()
            for record in self._storage.get_asset_check_execution_history(
                key, _MOST_FAILURES, status={AssetCheckExecutionRecordStatus.FAILED}
            )
        }
