"""Keeps a failed `verify` visible under CDC, where a batch's check covers only its own rows."""

from collections.abc import Collection, Iterable, Iterator

import dagster as dg
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecordStatus

from migration_assets.model.outcome import Failed, Imported, Outcome
from migration_assets.model.table import TableName
from migration_assets.orchestration.project import Project

# More than can fail in the time of one batch.
_MOST_FAILURES = 200
_MESSAGE = "A check failed while a batch was under way, so the partition will be compared."


class FailedChecks:
    """Watches for checksum checks that fail while a batch of changes is under way."""

    def __init__(
        self, project: Project, instance: dg.DagsterInstance, tables: Collection[TableName]
    ) -> None:
        self._storage = instance.event_log_storage
        self._keys = {
            table: dg.AssetCheckKey(project.keys.import_key(table), "checksum")
            for table in filter(project.syncs_rows, tables)
        }
        self._known = self._failures()

    def preserved_through(self, batch: Iterable[list[Outcome]]) -> Iterator[list[Outcome]]:
        """Passes a batch's outcomes on, and then fails again what failed meanwhile."""
        patches: list[Outcome] = []
        for outcomes in batch:
            yield outcomes
            patches += [done for done in outcomes if isinstance(done, Imported) and done.patch]
        yield self.to_fail_again(patches)

    def to_fail_again(self, recorded: Iterable[Outcome]) -> list[Outcome]:
        """Returns a failure for each changed partition whose check failed since the last call."""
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
