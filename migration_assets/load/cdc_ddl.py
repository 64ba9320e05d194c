"""Follows DROP, RENAME and changes of key columns for tables under `sync: rows`."""

from dataclasses import dataclass, replace
from typing import Literal

from migration_assets.config.row_sync import Ddl
from migration_assets.config.tables import TableSettings
from migration_assets.load.ddl import described, own_partitions, settle_intents
from migration_assets.load.job import Report, TableJob
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.cdc import OWN_COLUMNS, Departure
from migration_assets.model.commit_record import WrittenColumns
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.plan.planner import Planner
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.seals import Seals
from migration_assets.plan.survey import Record, Survey, TargetState, group_by_partition, survey
from migration_assets.staging.commit_records import CommitRecords, DefinitionRecords
from migration_assets.staging.keys import folder
from migration_assets.targets.base import PartitionLock


@dataclass(frozen=True, kw_only=True)
class _Dropping:
    format: Literal[1] = 1
    table: Table


def has_additions(migration: Migration, table: Table) -> bool:
    """Whether it has columns or indexes that this migration did not make."""
    recorded = CommitRecords(migration.bucket, table).written_columns()
    ours = OWN_COLUMNS.union(field.name for field in (recorded.fields if recorded else ()))
    return bool(table.elements) or any(column.name not in ours for column in table.columns)


def drop(migration: Migration, table: Table) -> None:
    migration.bucket.write(_key(table.name), _Dropping(table=table))
    finish_drop(migration, table.name)


def finish_drop(migration: Migration, name: TableName) -> None:
    """For a table that seems to be gone: its shards may not be."""
    if dropping := migration.bucket.read(_key(name), _Dropping):
        migration.target.change_applier().drop(dropping.table)
        migration.bucket.delete([_key(name)])


def _key(name: TableName) -> str:
    return f"{folder('receipts', str(name))}dropping.json"


def rebuilt(migration: Migration, state: TargetState, report: Report) -> TargetState:
    """With plans for what is there afterwards. Safe to repeat."""
    plan, name = state.plan, state.plan.target.name
    if plan.source.syncs_rows and not plan.target.uuid:
        finish_drop(migration, name)
    if not plan.origins:
        return state
    old = described(migration, name)
    if old and old.uuid == plan.target.uuid:
        settle_intents(migration, plan)
        before = replace(state, plans=[replace(plan, target=old)])
        job = TableJob(migration, before, {}, report)
        with job.lock(None) as lock:
            if plan.aligned and migration.target.change_applier().can_rename(old):
                _copy(job, lock, state)
            else:
                _drop(job)
    elif not old:
        finish_drop(migration, name)
    table = described(migration, name)
    shard_partitions = migration.target.shard_partitions([table])[name] if table else {}
    return replace(
        state,
        plans=Planner(migration).plan([plan.source], table),
        shard_partitions=shard_partitions,
    )


def _copy(job: TableJob, lock: PartitionLock, state: TargetState) -> None:
    """Readers see the old table until the exchange. Its partitions are compared afterwards."""
    migration, plan, change_applier = (
        job.migration,
        state.plan,
        job.migration.target.change_applier(),
    )
    before, own = job.live.shard_partitions(), own_partitions(job)
    copy = change_applier.copy(plan, lock.scratch)
    commits = CommitRecords(migration.bucket, copy)
    commits.record_columns(WrittenColumns(fields=plan.written))
    DefinitionRecords(migration.bucket).write(copy, plan.definition.record)
    for shard_partition, now in lock.scratch.shard_partitions().items():
        if (commit := own.get(shard_partition.partition)) and (
            share := commit.shard_checksums.get(shard_partition.shard)
        ):
            share = replace(share, blocks=now.blocks, rows=now.rows, version="", replaced=None)
            commits.write(
                replace(commit, shard_checksums={shard_partition.shard: share}, position="")
            )
    if {s: v.version for s, v in job.live.shard_partitions().items()} != {
        s: v.version for s, v in before.items()
    }:
        raise TransientError(f"Others keep inserting into {plan.target.name}.")
    change_applier.exchange(plan, lock.scratch)


def _drop(job: TableJob) -> None:
    """`mode: overwrite` gives up only the partitions that this migration has fed."""
    plan, table = job.plan, job.plan.target
    obstacles = {
        "rows that this migration did not write. Move them away": (
            not all(own_partitions(job).values())
        ),
        "columns or indexes that this migration did not make. Drop those": (
            has_additions(job.migration, table)
        ),
        "rows that a reload would not bring back. Run once with `mode: overwrite`": (
            plan.source.skipped_changes and plan.mode is not Mode.OVERWRITE
        ),
    }
    cause = f"A key column of {plan.name} was renamed or widened, so {table.name}"
    for obstacle, applies in obstacles.items():
        if applies:
            raise MigrationError(
                f"{cause} must be loaded anew, but it has {obstacle}, or rename the table."
            )
    drop(job.migration, table)
    job.report(Notice(plan.name, f"{cause} has been dropped, and is loaded anew."))


def due_departures(
    migration: Migration, catalogue: Catalogue, state_store: StateStore
) -> list[Departure]:
    settings = migration.settings
    if not (settings.syncs_rows and catalogue.is_complete):
        return []
    in_use = {settings.target_of(name) for name in catalogue.names}
    return [
        departure
        for departure in migration.source.change_log().departures()
        if settings.target_of(departure.table) not in in_use
        and _is_chosen(migration, catalogue, state_store, departure)
        and not Seals(migration).on_sources([departure.table])
    ]


def retire(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore
) -> list[Notice]:
    notices, is_all = [], all(map(scope.is_whole, catalogue.names))
    for departure in due_departures(migration, catalogue, state_store):
        if not (is_all or departure.table in scope.tables):
            continue
        name = migration.settings.target_of(departure.table)
        table = migration.target.describe([name]).get(name)
        fate = f"renamed to {departure.renamed_to}" if departure.renamed_to else "dropped"
        if isinstance(table, Table) and _is_ours(migration, table, departure.table):
            drop(migration, table)
            notices.append(Notice(departure.table, f"It was {fate}, so {name} has been dropped."))
        elif table:
            message = (
                f"It was {fate}, but {name} stays: it may hold rows or columns that are not ours."
            )
            notices.append(Notice(departure.table, message))
        else:
            finish_drop(migration, name)
        migration.source.change_log().dismiss(departure.table)
    return notices


def rename_targets(migration: Migration, found: Survey) -> list[Notice]:
    """Gives a renamed table its old target, where that fits. If any did, survey again."""
    plans = (state.plan for state in found.targets)
    new = {plan.name: plan for plan in plans if plan.source.syncs_rows and not plan.target.uuid}
    notices = []
    for departure in migration.source.change_log().departures() if new else ():
        old, plan = departure.table, new.pop(departure.renamed_to or departure.table, None)
        if plan and (table := _bequest(migration, old, plan)):
            # Until the table has its new name, each of these steps can be repeated.
            migration.source.change_log().bequeath(old, plan.name)
            commits = CommitRecords(migration.bucket, table)
            for commit in commits.read_for(None).values():
                lineages = (
                    replace(f, table=plan.name, attempt="", base="") for f in commit.lineages
                )
                commits.write(replace(commit, lineages=tuple(lineages), position=""))
            migration.target.change_applier().rename(table, plan.target.name)
            migration.source.change_log().dismiss(old)
            notices.append(
                Notice(old, f"It was renamed, so {table.name} is now {plan.target.name}.")
            )
    return notices


def _bequest(migration: Migration, old: TableName, heir: TablePlan) -> Table | None:
    """The old target, if the heir can carry on in it."""
    entry, name = migration.settings.entry_for(old), migration.settings.target_of(old)
    if not (entry and _follows_renames(entry)) or Seals(migration).on_sources([old]):
        return None
    table = migration.target.describe([name]).get(name)
    if not isinstance(table, Table) or not migration.target.change_applier().can_rename(table):
        return None
    commits = CommitRecords(migration.bucket, table)
    source_partitions = {
        lineage.table for commit in commits.read_for(None).values() for lineage in commit.lineages
    }
    if not source_partitions or source_partitions - {old, heir.name} or heir.source.skipped_changes:
        return None
    try:
        Planner(migration).plan([heir.source], table)
    except TransientError:
        raise
    except MigrationError:
        return None
    return table


def _follows_renames(entry: TableSettings) -> bool:
    return entry.syncs_rows and Ddl.RENAME_TABLE in entry.ddl and not entry.skipped_changes


def _is_chosen(
    migration: Migration, catalogue: Catalogue, state_store: StateStore, departure: Departure
) -> bool:
    """A renamed table that could not keep its target is loaded anew before the old one goes."""
    entry, heir = migration.settings.entry_for(departure.table), departure.renamed_to
    if not entry or not entry.syncs_rows:
        return False
    if heir is None or heir not in catalogue.names:
        return Ddl.DROP_TABLE in entry.ddl
    if not _follows_renames(entry):
        return False
    found, records = survey(migration, catalogue, [heir]), state_store.records([heir])[heir]
    is_created = any(not state.plan.statements for state in found.targets)
    return is_created and all(
        records.get(partition.key, Record()).passed for partition in found.partitions[heir].values()
    )


def _is_ours(migration: Migration, table: Table, source: TableName) -> bool:
    """Whether every partition is as we left it, with rows of that table alone."""
    commits = CommitRecords(migration.bucket, table)
    published, live = commits.read_for(None), migration.target.shard_partitions([table])[table.name]
    return not has_additions(migration, table) and all(
        key in published
        and published[key].describes(shard_partitions)
        and {lineage.table for lineage in published[key].lineages} == {source}
        for key, shard_partitions in group_by_partition(live).items()
    )
