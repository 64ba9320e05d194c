"""Jobs over many tables. They emit the assets' own events, without a range run's limits."""

from collections.abc import Iterator
from functools import partial

import dagster as dg
from pydantic import Field

from migration_assets.config.patterns import exact_pattern, parse_pattern
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Outcome
from migration_assets.model.table import TableName
from migration_assets.orchestration.events import Event
from migration_assets.orchestration.execution import Operation, execute
from migration_assets.orchestration.following import follow
from migration_assets.orchestration.memory import DagsterMemory
from migration_assets.orchestration.project import Project
from migration_assets.orchestration.snapshot import describe_known, rediscover
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.refresh import Effort, refresh
from migration_assets.transfer.scope import Memory, Scope, choose_tables
from migration_assets.transfer.undo import prune, restore
from migration_assets.transfer.verification import verify

OP_NAME_SUFFIX = "_tables"

_DESCRIPTIONS = {
    "refresh": "Loads what is new or changed, checks it, and publishes it.",
    "verify": "Compares source and target as they are now, value by value.",
    "prune": "Drops the partitions that we wrote and that have since left the source.",
    "restore": "Takes back a refresh or a prune that removed most of a partition's rows.",
}


class Selection(dg.Config):
    tables: list[str] = Field(default=[], description="Names or patterns. Empty for all tables.")
    partitions: list[str] = Field(default=[], description="Empty for all partitions.")
    bizdate: str = Field(default="", description="20240131, or 20240101..20240131.")
    scheduled_at: str = Field(default="", description="The time that parameters count from.")
    due: dict[str, list[str]] = Field(
        default={}, description="The sensor's choice: partition keys by table, empty for all."
    )
    follow: bool = Field(default=False, description="Go on for as long as rows keep changing.")


def run_config(job: str, selection: Selection) -> dg.RunConfig:
    return dg.RunConfig(ops={job + OP_NAME_SUFFIX: selection})


def build_job(project: Project, name: str) -> dg.JobDefinition:
    @dg.op(name=name + OP_NAME_SUFFIX, description=_DESCRIPTIONS[name], out={})
    def work(context: dg.OpExecutionContext, config: Selection) -> Iterator[Event]:
        operations: dict[str, Operation] = {
            "refresh": partial(follow, context, project)
            if config.follow
            else partial(_refresh, project, config, DagsterMemory(context.instance)),
            "verify": verify,
            "prune": prune,
            "restore": lambda migration, catalogue, scope, _: restore(migration, catalogue, scope),
        }
        locate = partial(locate_selection, project, config)
        dated = project.dated(config.bizdate, config.scheduled_at)
        yield from execute(context, dated, locate, operations[name], verifies=name == "verify")

    @dg.job(name=name, description=_DESCRIPTIONS[name], executor_def=dg.in_process_executor)
    def job() -> None:
        work()

    return job


def build_jobs(project: Project) -> dict[str, dg.JobDefinition]:
    return {name: build_job(project, name) for name in _DESCRIPTIONS}


def locate_selection(
    project: Project, selection: Selection, migration: Migration
) -> tuple[Catalogue, Scope]:
    if selection.due:
        due = {_exact_name(text): keys for text, keys in selection.due.items()}
        scope = Scope(frozenset(due), keys={name: keys for name, keys in due.items() if keys})
        return migration.retrying(lambda: describe_known(project, migration, scope.tables)), scope
    catalogue = rediscover(project, migration, strict=True)
    tables = choose_tables(project.settings, catalogue.names, selection.tables)
    return catalogue, Scope(tables, frozenset(selection.partitions))


def _exact_name(text: str) -> TableName:
    pattern = parse_pattern(text)
    return TableName(pattern.database.text, pattern.table.text)


def _refresh(
    project: Project,
    selection: Selection,
    intentions: DagsterMemory,
    migration: Migration,
    catalogue: Catalogue,
    scope: Scope,
    memory: Memory,
) -> Iterator[list[Outcome]]:
    is_by_hand = not selection.due
    if is_by_hand:
        migration.precheck()
        if not selection.partitions:
            whole_file = [entry.name for entry in project.settings.tables]
            intentions.follow(
                project.id, map(exact_pattern, scope.tables) if selection.tables else whole_file
            )
    everything = is_by_hand and not project.settings.resume
    return refresh(migration, catalogue, scope, memory, Effort(everything, strict=is_by_hand))
