"""Each table as an export asset and an import asset with its checks."""

import warnings
from collections.abc import Iterator
from functools import partial

import dagster as dg

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Outcome
from migration_assets.orchestration.events import Event
from migration_assets.orchestration.execution import execute
from migration_assets.orchestration.keys import (
    CHECKS,
    export_key,
    import_key,
    plain,
    source_key,
    table_id,
)
from migration_assets.orchestration.metadata import column_schema
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import TableEntry, describe_known
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.refresh import Effort, refresh
from migration_assets.transfer.scope import Memory, Scope
from migration_assets.transfer.verification import verify

# Checks by partition are the product's core, and the pinned Dagster has them.
warnings.filterwarnings("ignore", "Specifying a partitions_def on an AssetCheckSpec")


def source_asset(project: Project, table: TableEntry) -> dg.AssetSpec:
    return dg.AssetSpec(
        source_key(table.name),
        description=table.comment or f"{table.name} on the source: {table.engine}.",
        group_name=plain(table.name.database),
        kinds={project.settings.source.type},
        metadata={
            "dagster/table_name": str(table.name),
            "dagster/column_schema": column_schema(
                (c.name, c.type, c.comment) for c in table.columns
            ),
        },
    )


def table_assets(project: Project, table: TableEntry) -> dg.AssetsDefinition:
    name, group = table.name, plain(table.name.database)
    imports = project.settings.imports
    partitions = dg.DynamicPartitionsDefinition(name=table_id(name))
    by = f"by {table.partition_by}" if table.partition_by else "as one partition"

    @dg.multi_asset(
        name=table_id(name),
        specs=[
            dg.AssetSpec(
                export_key(name),
                deps=[source_key(name)],
                description=f"{name} as files and a manifest in the staging area, {by}.",
                group_name=group,
                kinds={"s3"},
                partitions_def=partitions,
                skippable=True,
            ),
            dg.AssetSpec(
                import_key(name),
                deps=[export_key(name)],
                description=(
                    f"{name} in {table.target} on the target, checked before it is visible."
                ),
                group_name=group,
                kinds={project.settings.target.type},
                metadata={"dagster/table_name": str(table.target)},
                partitions_def=partitions,
                skippable=True,
            ),
        ][: 2 if imports else 1],
        check_specs=[
            dg.AssetCheckSpec(
                check, asset=import_key(name), description=text, partitions_def=partitions
            )
            for check, text in CHECKS.items()
            if imports
        ],
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def move_table(context: dg.AssetExecutionContext) -> Iterator[Event]:
        scope = Scope(frozenset([name]), keys={name: context.partition_keys})
        selected = context.selected_asset_keys
        operation = (
            partial(_materialize, imports=import_key(name) in selected) if selected else verify
        )
        yield from execute(
            context.op_execution_context,
            project,
            partial(_locate, project, scope),
            operation,
            verifies=not selected,
        )

    return move_table


def _locate(project: Project, scope: Scope, migration: Migration) -> tuple[Catalogue, Scope]:
    catalogue = describe_known(project, migration, scope.tables)
    for name in scope.tables - {*catalogue.tables, *catalogue.problems}:
        raise MigrationError(f"{name} is no longer on the source.")
    return catalogue, scope


def _materialize(
    migration: Migration, catalogue: Catalogue, scope: Scope, memory: Memory, *, imports: bool
) -> Iterator[list[Outcome]]:
    migration.precheck()
    return refresh(migration, catalogue, scope, memory, Effort(everything=True, imports=imports))
