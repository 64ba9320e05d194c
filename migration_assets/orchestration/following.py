"""One run applies batch after batch while rows keep changing, which spares each a run's start."""

import time
from collections.abc import Iterator

import dagster as dg
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.scheduler.instigation import InstigatorStatus

from migration_assets.config.row_sync import Ddl
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Failed, Imported, Outcome
from migration_assets.model.table import TableName
from migration_assets.orchestration.pools import is_awaited
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import describe_known
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.refresh import Effort, refresh
from migration_assets.transfer.scope import Memory, Scope
from migration_assets.transfer.sealed import Seals
from migration_assets.transfer.survey import Survey
from migration_assets.transfer.watch import Due

SENSOR_NAME = "keep_fresh"

BATCH_SECONDS, IDLE_SECONDS = 4.0, 60.0
# Keeps a run's event log small enough to open.
_LONGEST_SECONDS = 1800


def follow(
    context: dg.OpExecutionContext,
    project: Project,
    migration: Migration,
    catalogue: Catalogue,
    scope: Scope,
    memory: Memory,
) -> Iterator[list[Outcome]]:
    """Ends at anything out of the ordinary, and leaves that to the sensor."""
    started = changed = time.monotonic()
    stamps = project.stamps
    while True:
        began, has_failed = time.monotonic(), False
        for outcomes in refresh(migration, catalogue, scope, memory, Effort()):
            yield outcomes
            has_failed |= any(isinstance(outcome, Failed) for outcome in outcomes)
            if any(isinstance(outcome, Imported) for outcome in outcomes):
                changed = time.monotonic()
        if has_failed or began > min(changed + IDLE_SECONDS, started + _LONGEST_SECONDS):
            return
        time.sleep(max(0, began + BATCH_SECONDS - time.monotonic()))
        if (
            _is_paused(context, project)
            or is_awaited(project, context.instance)
            or project.stamps != stamps
        ):
            return
        catalogue = migration.retrying(lambda: describe_known(project, migration, scope.tables))
        if not scope.tables <= catalogue.tables.keys() or Seals(migration).on_sources(scope.tables):
            return


def tables_to_follow(
    project: Project, due: Due, found: Survey, idle: set[TableName]
) -> set[TableName]:
    """If one is due, all that are sound share its run, and so its reading of the log."""
    names = {state.plan.name for state in found.targets if project.syncs_rows(state.plan.name)}
    if names.isdisjoint(due.whole):
        return set()
    return names & {*due.whole, *(name for name in idle if str(name) not in due.timers.tables)}


def unwanted_tables(project: Project, found: Survey) -> set[TableName]:
    """New tables, where the entry does not follow CREATE TABLE."""
    return {
        state.plan.name
        for state in found.targets
        if (entry := project.settings.entry_for(state.plan.name))
        and Ddl.CREATE_TABLE not in entry.ddl
        and not state.plan.target.uuid
    }


def _is_paused(context: dg.OpExecutionContext, project: Project) -> bool:
    origin = context.run.remote_job_origin
    return any(
        (state.instigator_name, state.status)
        == (project.named(SENSOR_NAME), InstigatorStatus.STOPPED)
        and (origin is None or state.origin.location_name == origin.location_name)
        for state in context.instance.all_instigator_state(instigator_type=InstigatorType.SENSOR)
    )
