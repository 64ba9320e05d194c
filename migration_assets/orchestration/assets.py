"""Builds each table's source, export and import assets, and the import's checks."""

import warnings
from collections.abc import Iterator
from functools import partial

import dagster as dg
from dagster._core.execution.plan.outputs import StepOutputData, StepOutputHandle

from migration_assets.load.refresh import RefreshOptions, refresh
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Outcome
from migration_assets.orchestration.events import Event, as_text, column_schema
from migration_assets.orchestration.failed_checks import FailedChecks
from migration_assets.orchestration.jobs import RELOAD
from migration_assets.orchestration.keys import CHECKS
from migration_assets.orchestration.pools import op_pool
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import TableEntry, describe_known
from migration_assets.orchestration.steps import step
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.verify.runner import verify

# Checks by partition are the product's core, and the pinned Dagster has them.
warnings.filterwarnings("ignore", "Specifying a partitions_def on an AssetCheckSpec")

_CONFIG = {"reload": dg.Field(bool, default_value=False, description=RELOAD)}


def source_asset(project: Project, table: TableEntry, among: int) -> dg.AssetSpec:
    """Builds the external asset that stands for a source table, one of `among` tables."""
    return dg.AssetSpec(
        project.keys.source_key(table.name),
        description=as_text(table.comment or f"{table.name} on the source, a {table.engine}."),
        group_name=project.keys.group("source", table.name, among=among),
        kinds={project.settings.source.type},
        metadata={
            # As dagster/table_name, the UI would take it for the target's table of that name.
            "table": str(table.name),
            "dagster/column_schema": column_schema(table.columns),
        },
    )


def table_assets(project: Project, table: TableEntry, among: int) -> dg.AssetsDefinition:
    """Builds a table's export and import assets, which one op materializes."""
    name, keys, settings = table.name, project.keys, project.settings
    partitions = dg.DynamicPartitionsDefinition(name=keys.table_id(name))
    specs, imported = _specs(project, table, among, partitions), keys.import_key(name)
    most = settings.dagster.max_partitions_per_run

    @dg.multi_asset(
        name=partitions.name,
        specs=specs,
        check_specs=[
            dg.AssetCheckSpec(
                check, asset=imported, description=text, blocking=True, partitions_def=partitions
            )
            for check, text in CHECKS.items()
            if settings.imports
        ],
        can_subset=True,
        config_schema=_CONFIG,
        backfill_policy=dg.BackfillPolicy.multi_run(most)
        if most
        else dg.BackfillPolicy.single_run(),
        pool=op_pool(project),
    )
    def move_table(context: dg.AssetExecutionContext) -> Iterator[Event | dg.DagsterEvent]:
        selected, op = context.selected_asset_keys, context.op_execution_context
        if not {*selected, *(c.asset_key for c in context.selected_asset_check_keys)} <= {
            spec.key for spec in specs
        }:
            raise dg.Failure(
                "These assets were given other keys in Python, where the commands cannot see "
                f"them. Set the keys under `dagster` in {project.files[0].name}."
            )
        # The UI's "Execute all" names no partition.
        chosen = {name: context.partition_keys} if op.has_partitions else {}
        scope = Scope(frozenset([name]), keys=chosen)
        reload = op.op_config["reload"]
        options = RefreshOptions(everything=True, imports=imported in selected, reload=reload)
        failed_checks = FailedChecks(project, context.instance, scope.tables)
        operation = partial(_materialize, options, failed_checks) if selected else verify
        locate = partial(_locate, project, scope)
        yield from step(op, project, locate, operation, verifies=not selected)
        yield from _outputs(op)

    return move_table


def _specs(
    project: Project, table: TableEntry, among: int, partitions: dg.DynamicPartitionsDefinition
) -> list[dg.AssetSpec]:
    name, keys = table.name, project.keys
    by = f"by {table.partition_by}" if table.partition_by else "as one partition"
    spec = partial(dg.AssetSpec, partitions_def=partitions, skippable=True)
    exported = spec(
        keys.export_key(name),
        deps=[keys.source_key(name)],
        description=as_text(f"Files and a manifest in the staging area, {by}."),
        group_name=keys.group("export", name, among=among),
        kinds={"s3"},
    )
    if not project.settings.imports:
        return [exported]
    imported = spec(
        keys.import_key(name),
        deps=[exported.key],
        description=as_text(f"{table.target} on the target, checked before it is visible.")
        + "\n\nIt exports what it needs. If the UI warns of missing upstream data, go ahead.",
        group_name=keys.group("import", name, among=among),
        kinds={project.settings.target.type},
        metadata={"dagster/table_name": str(table.target)},
    )
    return [exported, imported]


def _outputs(context: dg.OpExecutionContext) -> Iterator[dg.DagsterEvent]:
    """Lets downstream steps start. An `Output` would also materialize each partition again."""
    own = context.get_step_execution_context()
    for name in sorted(context.selected_output_names):
        output = StepOutputData(StepOutputHandle(own.step.key, name))
        yield dg.DagsterEvent.step_output_event(own, output)


def _locate(project: Project, scope: Scope, migration: Migration) -> tuple[Catalogue, Scope]:
    catalogue = describe_known(project, migration, scope.tables)
    for name in scope.tables - {*catalogue.tables, *catalogue.problems}:
        raise MigrationError(f"{name} is no longer on the source.")
    return catalogue, scope


def _materialize(
    options: RefreshOptions,
    failed_checks: FailedChecks,
    migration: Migration,
    catalogue: Catalogue,
    scope: Scope,
    state_store: StateStore,
) -> Iterator[list[Outcome]]:
    migration.precheck()
    return failed_checks.preserved_through(
        refresh(migration, catalogue, scope, state_store, options)
    )
