"""Runs CDC in one long run, batch after batch, which spares each batch a run's start-up."""

import time
from collections.abc import Iterator
from itertools import chain

import dagster as dg
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.scheduler.instigation import InstigatorStatus

from migration_assets.config.row_sync import Ddl
from migration_assets.load.cdc_repairs import Repairs
from migration_assets.load.refresh import RefreshOptions, refresh
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Failed, Imported, Outcome
from migration_assets.model.table import TableName
from migration_assets.orchestration.failed_checks import FailedChecks
from migration_assets.orchestration.pools import is_awaited
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import describe_known
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.seals import Seals
from migration_assets.plan.survey import Survey

SENSOR_NAME = "keep_fresh"

BATCH_SECONDS, IDLE_SECONDS = 4.0, 300.0
# Keeps a run's event log small enough to open.
_LONGEST_SECONDS = 1800


def follow(
    context: dg.OpExecutionContext,
    project: Project,
    migration: Migration,
    catalogue: Catalogue,
    scope: Scope,
    state_store: StateStore,
) -> Iterator[list[Outcome]]:
    """Applies batches of changes until the tables fall idle or the run should give way.

    Unless it is stopped from outside, it goes on until the repairs under way are done.
    """
    started = changed = time.monotonic()
    stamps, failed_checks = project.stamps, FailedChecks(project, context.instance, scope.tables)
    with Repairs(migration) as repairs:
        while True:
            began = time.monotonic()
            awake = Scope(scope.tables.intersection(catalogue.names) - repairs.resting_tables)
            batch = refresh(
                migration, catalogue, awake, state_store, RefreshOptions(divide=repairs.divide)
            )
            recorded: list[Outcome] = []
            for outcomes in chain(repairs.finished(), batch):
                yield outcomes
                repairs.note(outcomes)
                recorded += outcomes
            yield failed_checks.to_fail_again(recorded)
            if any(isinstance(outcome, Imported) for outcome in recorded):
                changed = time.monotonic()
            is_superseded = any(isinstance(o, Failed) and o.cause == "newer run" for o in recorded)
            is_over = began > changed + IDLE_SECONDS or not repairs.takes_more
            if is_superseded or (is_over and not repairs.is_busy):
                break
            time.sleep(max(0, began + BATCH_SECONDS - time.monotonic()))
            is_stopped = _is_paused(context, project) or project.stamps != stamps
            if is_stopped or Seals(migration).on_sources(scope.tables):
                break
            catalogue = migration.retrying(lambda: describe_known(project, migration, scope.tables))
            repairs.takes_more &= (
                began < started + _LONGEST_SECONDS
                and scope.tables <= {*catalogue.names}
                and not is_awaited(project, context.instance)
            )
        yield from repairs.finished()


def cdc_tables(found: Survey) -> set[TableName]:
    """Returns the tables under `sync: rows` whose changes all show in the source's log."""
    return {
        state.plan.name
        for state in found.targets
        if state.plan.source.syncs_rows
        and all(partition.is_versioned for partition in state.partitions[state.plan.name].values())
    }


def unwanted_tables(project: Project, found: Survey) -> set[TableName]:
    """Returns the new tables whose entry does not follow CREATE TABLE."""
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
