"""Measures the rates and lag of CDC tables, and checks the lag against `max_lag`."""

import time
from collections.abc import Iterator, Sequence

import dagster as dg

from migration_assets.migration import Migration
from migration_assets.model.errors import MigrationError
from migration_assets.model.table import TableName
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import describe_known
from migration_assets.overview.status import TableStatus, status
from migration_assets.plan.scope import Scope

FRESHNESS = "freshness"

_REPEAT_SECONDS = _RATE_SECONDS = 60
_MOST_BATCHES = 1000


def add_rates(
    project: Project, instance: dg.DagsterInstance, table: TableName, table_status: TableStatus
) -> None:
    """Sets a table's rows and bytes a second, averaged over the last minute."""
    recent = dg.AssetRecordsFilter(
        project.keys.import_key(table), after_timestamp=time.time() - _RATE_SECONDS
    )
    records = instance.fetch_materializations(recent, _MOST_BATCHES).records
    events = [event.metadata for record in records if (event := record.asset_materialization)]
    moved = [metadata for metadata in events if metadata["files"].value]
    seconds = (
        time.time() - records[-1].timestamp if len(records) == _MOST_BATCHES else _RATE_SECONDS
    )
    table_status.rows_per_second, table_status.bytes_per_second = (
        round(sum(int(str(metadata[figure].value)) for metadata in moved) / seconds, 1)
        for figure in ("rows", "bytes")
    )


def freshness_check(project: Project, table: TableName) -> dg.AssetChecksDefinition:
    """Builds the check that fails when a table's lag is above its `max_lag`."""
    spec = dg.AssetCheckSpec(
        FRESHNESS,
        asset=project.keys.import_key(table),
        description="No change has waited longer than max_lag.",
    )

    @dg.multi_asset_check(name=f"{project.keys.table_id(table)}_{FRESHNESS}", specs=[spec])
    def check(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        migration, scope = Migration(project.settings), Scope(frozenset([table]))
        try:
            catalogue = describe_known(project, migration, scope.tables)
            found = status(migration, catalogue, scope, project.state_store(context.instance))
        except MigrationError as error:
            raise dg.Failure(str(error)) from None
        if not found:
            raise dg.Failure(f"{table} is no longer on the source.")
        result = _evaluation(project, context.instance, table, found[0])
        yield dg.AssetCheckResult(
            passed=result.passed, description=result.description, metadata=result.metadata
        )

    return check


def due_freshness_checks(
    project: Project,
    instance: dg.DagsterInstance,
    statuses: Sequence[tuple[TableName, TableStatus]],
) -> list[dg.AssetCheckEvaluation]:
    """Evaluates each table's freshness when its result changes, or else once a minute."""
    keys = {
        table: dg.AssetCheckKey(project.keys.import_key(table), FRESHNESS) for table, _ in statuses
    }
    latest = instance.event_log_storage.get_latest_asset_check_execution_by_key([*keys.values()])

    def is_news(table: TableName, table_status: TableStatus) -> bool:
        last = latest.get(keys[table])
        if not last or last.create_timestamp < time.time() - _REPEAT_SECONDS:
            return True
        return (last.status.value == "SUCCEEDED") != _is_fresh(project, table, table_status)

    return [_evaluation(project, instance, *pair) for pair in statuses if is_news(*pair)]


def _is_fresh(project: Project, table: TableName, table_status: TableStatus) -> bool:
    entry = project.settings.entry_for(table)
    return (
        entry is not None and not table_status.problem and table_status.lag_seconds <= entry.max_lag
    )


def _evaluation(
    project: Project, instance: dg.DagsterInstance, table: TableName, table_status: TableStatus
) -> dg.AssetCheckEvaluation:
    add_rates(project, instance, table, table_status)
    waiting = f"The oldest change that is missing has waited {table_status.lag_seconds:,} s."
    is_current = table_status.is_done and not table_status.replica_lag_seconds
    figures = ("phase", "lag_seconds", "rows_per_second", "bytes_per_second")
    return dg.AssetCheckEvaluation(
        asset_key=project.keys.import_key(table),
        check_name=FRESHNESS,
        passed=_is_fresh(project, table, table_status),
        description=table_status.problem or ("Nothing is waiting." if is_current else waiting),
        metadata={figure: getattr(table_status, figure) for figure in figures},
        severity=dg.AssetCheckSeverity.ERROR,
    )
