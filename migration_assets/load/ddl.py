"""Runs a plan's DDL, and keeps the record of definitions up to date."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from migration_assets.clickhouse.definition_items import items_of, same_item
from migration_assets.load.job import Report, TableJob, loses_most
from migration_assets.load.ownership import Ownership
from migration_assets.migration import Migration
from migration_assets.model.checksum import EMPTY, by_partition
from migration_assets.model.commit_record import CommitRecord
from migration_assets.model.definitions import DefinitionRecord, Item, ItemRecord, Kind, Refusal
from migration_assets.model.errors import (
    AccessError,
    CancelledError,
    MigrationError,
    TransientError,
)
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import Mode, TablePlan, ttl_instant
from migration_assets.model.secrets import redact
from migration_assets.model.table import Table, TableName
from migration_assets.plan.planner import Planner
from migration_assets.plan.seals import refuse_sealed
from migration_assets.plan.survey import TargetState, group_by_partition
from migration_assets.staging.commit_records import CommitRecords, DefinitionRecords


def settle_intents(migration: Migration, plan: TablePlan) -> None:
    if not plan.target.uuid:
        return
    commits, name = CommitRecords(migration.bucket, plan.target), plan.target.name
    drafts = [draft for intent in commits.intents().values() for draft in intent.commits]
    table = migration.target.describe([name]).get(name) if drafts else None
    if not isinstance(table, Table):
        return
    live = migration.target.open(replace(plan, target=table))
    for draft in (d for d in drafts if all(table.column(field.name) for field in d.fields)):
        # Read first, so that an insert after the comparison does not pass for ours.
        shard_partitions = live.shard_partitions([draft.partition])
        found = live.checksums(draft.fields, [draft.partition])
        held = {shard_partition.shard: checksum for shard_partition, checksum in found.items()}
        if held == {n: s.checksum for n, s in draft.shard_checksums.items() if s.checksum != EMPTY}:
            seen = {
                shard_partition.shard: replace(
                    share, blocks=now.blocks, rows=now.rows, version=now.version
                )
                for shard_partition, now in shard_partitions.items()
                if (share := draft.shard_checksums.get(shard_partition.shard))
            }
            commits.write(replace(draft, shard_checksums=draft.shard_checksums | seen))


_PARALLEL_WRITES = 8
_IGNORED = "The target took the statement, but did not change."
_FOREIGN_ROWS = "It could expire rows that only the target has."


def altered(migration: Migration, state: TargetState, report: Report) -> TargetState:
    """Creates or alters the target table, and plans again for the result. Safe to repeat."""
    plan, records = state.plan, DefinitionRecords(migration.bucket)
    if plan.target.uuid:
        refuse_sealed(migration, plan.target.name)
        settle_intents(migration, plan)
        records.write(plan.target, plan.definition.record)
    refused = _apply(migration, state, report)
    table = described(migration, plan.target.name)
    if table is None:
        raise MigrationError(f"{plan.target.name} was dropped as it was created.")
    records.write(table, _record_after(plan, table, refused))
    if plan.definition.affects_rows:
        state = replace(
            state, shard_partitions=migration.target.shard_partitions([table])[table.name]
        )
    state = replace(state, plans=Planner(migration).plan([p.source for p in state.plans], table))
    ran = [s for s in plan.statements if plan.definition.optional.get(s) not in refused]
    for statement in (s for s in ran if s.startswith("ALTER")):
        report(Notice(plan.name, f"Ran on the target: {redact(statement)}"))
    for notice in _difference_notices([state]):
        report(notice)
    return state


def record_definitions(migration: Migration, states: Sequence[TargetState]) -> list[Notice]:
    """Stores the outdated records of tables that have no DDL due, and says what still differs."""
    records = DefinitionRecords(migration.bucket)
    states = [state for state in states if not state.plan.statements]
    outdated = records.outdated([state.plan for state in states])
    with ThreadPoolExecutor(_PARALLEL_WRITES) as pool:
        list(pool.map(lambda plan: records.write(plan.target, plan.definition.record), outdated))
    return _difference_notices(states)


def _difference_notices(states: Sequence[TargetState]) -> list[Notice]:
    return [
        Notice(plan.name, str(difference))
        for state in states
        for plan in state.plans
        for difference in plan.definition_differences
    ]


def described(migration: Migration, name: TableName) -> Table | None:
    table = migration.target.describe([name]).get(name)
    if isinstance(table, str):
        raise MigrationError(table)
    return table


def job_before_ddl(migration: Migration, state: TargetState, report: Report) -> TableJob:
    """Returns a job on the target table as it is, without the changes that the plan has due."""
    table = described(migration, state.plan.target.name) or state.plan.target
    before = replace(state, plans=[replace(own, target=table) for own in state.plans])
    return TableJob(migration, before, {}, report)


def own_partitions(job: TableJob) -> dict[str, CommitRecord | None]:
    """The receipt of each partition that holds rows; None if it holds any that others wrote."""
    ownership, commits = Ownership(job), job.commits.read_for(None)
    return {
        key: commits.get(key) if ownership.may_replace(shard_partitions, commits.get(key)) else None
        for key, shard_partitions in group_by_partition(job.live.shard_partitions()).items()
    }


def _apply(migration: Migration, state: TargetState, report: Report) -> dict[Item, str]:
    """Runs the statements. Returns the items that were not altered, each with the reason."""
    plan, definition = state.plan, state.plan.definition
    if not definition.optional:
        migration.target.apply(plan)
        return {}
    refused: dict[Item, str] = {}
    if definition.shorter_ttls and state.shard_partitions:
        job = job_before_ddl(migration, state, report)
        if (commits := _reloadable_partitions(job)) is None:
            refused = dict.fromkeys(definition.shorter_ttls, _FOREIGN_ROWS)
        elif Item(Kind.TTL) in definition.shorter_ttls:
            _keep_expiring_exports(job, commits)
    for statement in plan.statements:
        item = definition.optional.get(statement)
        try:
            if item not in refused:
                migration.target.apply(replace(plan, statements=(statement,)))
        except (AccessError, CancelledError, TransientError):
            raise
        except MigrationError as error:
            if item is None:
                raise
            refused[item] = str(error)
    return refused


def _reloadable_partitions(job: TableJob) -> dict[str, CommitRecord] | None:
    """Each partition's receipt, or None unless every row is a copy of one of the sources'."""
    if job.plan.mode is Mode.APPEND:
        return None
    sources, commits = {plan.name for plan in job.state.plans}, own_partitions(job)
    own = {
        key: commit
        for key, commit in commits.items()
        if commit and all(lineage.table in sources for lineage in commit.lineages)
    }
    return own if len(own) == len(commits) else None


def _keep_expiring_exports(job: TableJob, commits: dict[str, CommitRecord]) -> None:
    """Keeps, for `restore`, the partitions of which the source's new TTL removes most rows."""
    plan, live = job.plan, job.migration.target.open(job.plan)
    columns = {column.name for column in plan.target.stored_columns}
    fields = [field for field in plan.written if field.name in columns]
    left = by_partition(live.checksums(fields, commits, instant=ttl_instant([plan])))
    for key, commit in commits.items():
        before, after = commit.checksum.rows, left.get(key, EMPTY).rows
        lineages = [lineage for lineage in commit.lineages if lineage.attempt]
        if lineages and loses_most(before, after):
            for lineage in lineages:
                source_partition = job.source_partition(lineage.name)
                job.exports(lineage.table).keep(
                    lineage,
                    source_partition.key if source_partition else lineage.partition,
                    job.commits.root,
                )
            message = (
                f"The source's new TTL leaves {after:,} of {before:,} rows in partition {key}. If "
                "that is a mistake, correct the TTL, `run`, and `restore` within a week."
            )
            job.report(Notice(plan.name, message))


def _record_after(plan: TablePlan, table: Table, refused: dict[Item, str]) -> DefinitionRecord:
    """Pairs each item that was written with the text that the target prints for it."""
    record, actual = plan.definition.record, items_of(table)
    items, refusals = {own.item: own for own in record.items}, list(record.refusals)
    for item, text in plan.definition.written.items():
        result, before = actual.get(item, ""), items.get(item, ItemRecord(item)).target
        is_ignored = result == before and not same_item(item, text, result)
        if item in refused or is_ignored:
            refusals.append(Refusal(item, text, result, refused.get(item, _IGNORED)))
        elif bool(text) == bool(result):
            items[item] = ItemRecord(item, text, result)
    kept = (items[item] for item in sorted(items) if items[item] != ItemRecord(item))
    return DefinitionRecord(items=tuple(kept), refusals=tuple(refusals))
