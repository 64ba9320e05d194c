"""Stops a run when another server answers as the source and lacks many of the rows."""

from collections.abc import Iterator
from functools import partial

from migration_assets.load.job import count_rows, loses_most
from migration_assets.migration import Migration
from migration_assets.model.errors import MigrationError
from migration_assets.model.source_record import is_same_server, server_id
from migration_assets.plan.survey import Survey, TargetState
from migration_assets.staging.commit_records import CommitRecords


def refuse_replaced_source(migration: Migration, found: Survey) -> None:
    """Counts each table's rows once for each new server, before anything is written."""
    owner = migration.retrying(migration.identify_source)
    names = migration.source_facts.names
    if not all(is_same_server(server, names) for server in owner.record.servers):
        for state in found.targets:
            migration.retrying(partial(_check_table, migration, state))
    migration.retrying(owner.save)


def _check_table(migration: Migration, state: TargetState) -> None:
    names, table = migration.source_facts.names, state.plan.target
    commits = CommitRecords(migration.bucket, table)
    if not table.uuid or commits.checked_server() == names:
        return
    if migration.settings.accept_source != server_id(names):
        for what, before, after in _row_counts(migration, state, commits):
            if loses_most(before, after):
                raise MigrationError(
                    f"Another server now answers as the source, and it has {after:,} of the "
                    f"{before:,} rows of {what}. Nothing was changed. Check where the source's "
                    "address leads. If this server is the right one, add "
                    f"`accept_source: {server_id(names)}` to the file."
                )
    commits.record_checked_server(names)


def _row_counts(
    migration: Migration, state: TargetState, commits: CommitRecords
) -> Iterator[tuple[str, int, int]]:
    """Yields each table and partition that another server filled, with its rows then and now."""
    lineages = {
        lineage.name: lineage
        for commit in commits.read_for(None).values()
        if not is_same_server(commit.origins, migration.source_facts.names)
        for lineage in commit.lineages
    }
    for plan in state.plans:
        listed = state.partitions[plan.name]
        before = {
            key: lineage.checksum.rows
            for (table, key), lineage in lineages.items()
            if table == plan.name and (key in listed or not state.is_partial)
        }
        is_rekeyed = any(
            lineage.table == plan.name and lineage.partition_by != plan.source.partition_by
            for lineage in lineages.values()
        )
        counted = [p for key, p in listed.items() if key in before or (before and is_rekeyed)]
        after = count_rows(migration.source, plan, counted)
        yield str(plan.name), sum(before.values()), sum(after.values())
        for key in () if is_rekeyed else after:
            yield f"partition {listed[key].key} of {plan.name}", before[key], after[key]
