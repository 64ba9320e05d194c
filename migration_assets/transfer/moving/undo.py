"""Mirrors a drop on the source, or takes back a refresh that removed most of a partition."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.outcome import Failed, Imported, Notice, Outcome, Pruned
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.staging.exports import KeptExport
from migration_assets.transfer.job import FeedName, Results, TableJob, feed_of
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.checksum_upgrade import upgrade_checksums
from migration_assets.transfer.moving.copies import restore_copy
from migration_assets.transfer.moving.losses import keep_rows
from migration_assets.transfer.moving.regroup import Change, regroup
from migration_assets.transfer.moving.source_change import refuse_replaced_source
from migration_assets.transfer.planning.survey import survey
from migration_assets.transfer.scope import Memory, Scope


def prune(
    migration: Migration, catalogue: Catalogue, scope: Scope, memory: Memory
) -> Iterator[list[Outcome]]:
    """Removes only rows that we wrote. Their last export stays for a week."""
    for job, outcomes in _jobs(migration, catalogue, scope, removes_rows=True):
        records = memory.records([plan.name for plan in job.state.plans])
        keys = {
            (table, r.partition): key for table, own in records.items() for key, r in own.items()
        }
        receipts = [
            r for r in job.receipts.read_for(None).values() if job.is_same_source(r.origins)
        ]
        groups: dict[str | None, list[Feed]] = defaultdict(list)
        for feed in _vanished(job, scope, receipts):
            if not scope.partitions or scope.partitions & {feed.partition, keys.get(feed.name)}:
                groups[feed.partition if job.state.aligned else None].append(feed)
        for group, feeds in groups.items():
            outcomes.extend(_remove(job, group, feeds, keys))
        for receipt in receipts if scope.partitions else ():
            outcomes.extend(_release_holds(job, scope, receipt))
        yield outcomes


def _vanished(job: TableJob, scope: Scope, receipts: list[Receipt]) -> list[Feed]:
    """A partition or table that the file merely leaves out has not vanished."""
    source = job.migration.source
    listed = source.partitions([plan.source for plan in job.state.plans])
    feeds = {feed.name: feed for receipt in receipts for feed in receipt.feeds}.values()
    others = {feed.table for feed in feeds} - listed.keys()
    dropped = others - set(source.describe(others).names)
    return [
        feed
        for feed in feeds
        if feed.table in dropped
        or (feed.table in scope.tables & listed.keys() and feed.partition not in listed[feed.table])
    ]


def _remove(
    job: TableJob, group: str | None, feeds: list[Feed], keys: dict[FeedName, str]
) -> list[Outcome]:
    for feed in feeds:
        keep_rows(job, feed, keys.get(feed.name, feed.partition))
    names = {feed.name for feed in feeds}
    results = _rebuild(job, Change(group, remove=names), names)
    pruned = [Pruned(name[0], keys.get(name, name[1])) for name in sorted(names - results.keys())]
    return [*_reported(results), *pruned]


def _release_holds(job: TableJob, scope: Scope, receipt: Receipt) -> list[Outcome]:
    """Naming a restored partition accepts the loss that the restore took back."""
    feeders = (job.feeder(feed.name) for feed in receipt.feeds if feed.restored)
    held = {f.name: f for f in feeders if f and scope.choose(f.plan.name, [f.partition])}
    if held:
        feeds = tuple(replace(f, restored=False) if f.name in held else f for f in receipt.feeds)
        job.receipts.write(replace(receipt, feeds=feeds))
    return [
        Notice(f.plan.name, f"From the next run, partition {f.partition.key} follows the source.")
        for f in held.values()
    ]


def restore(migration: Migration, catalogue: Catalogue, scope: Scope) -> Iterator[list[Outcome]]:
    """Publishes the largest kept export of each partition: the one from before the accident."""
    has_found = False
    for job, outcomes in _jobs(migration, catalogue, scope):
        for plan in job.state.plans:
            kept = job.exports(plan.name).kept() if plan.name in scope.tables else []
            kept = [export for export in kept if _is_ours(job, plan, export)]
            best = {
                export.partition: export for export in sorted(kept, key=lambda export: export.rows)
            }
            for export in best.values():
                feeder = job.feeder((plan.name, export.partition))
                names = feeder.partition.names if feeder else {export.key, export.partition}
                if not scope.partitions or scope.partitions & names:
                    has_found = True
                    outcomes.extend(_restore(job, plan, export))
        yield outcomes
    if not has_found:
        raise UsageError(
            "Nothing to restore. A partition's rows are kept, for a week, only when it is pruned "
            "or when a refresh removes more than half of it or of its table."
        )


def _is_ours(job: TableJob, plan: TablePlan, export: KeptExport) -> bool:
    """Another file may use the same folder, with another target and other settings."""
    if export.target == job.receipts.root:
        return True
    if export.copy or job.migration.source_record.is_shared:
        return False
    manifest = job.exports(plan.name).intact(export.partition, export.attempt)
    return not export.target or (manifest is not None and manifest.recipe == plan.recipe)


def _restore(job: TableJob, plan: TablePlan, export: KeptExport) -> list[Outcome]:
    exports = job.exports(plan.name)
    if copy := export.copy:
        try:
            rows = job.migration.retrying(lambda: restore_copy(job, copy))
        except MigrationError as error:
            return _reported({copy.feed.name: error})
        exports.release(export, delete_files=False)
        job.live.publisher().drop_copy(copy.table)
        return [Notice(plan.name, f"Partition {export.key} is back to {rows:,} rows.")]
    manifest = exports.intact(export.partition, export.attempt)
    if manifest is None:
        return [Failed(plan.name, (), f"The kept export of partition {export.key} has lost files.")]
    feed: Feed = replace(feed_of(plan, manifest, set()), restored=True)
    change = Change(export.partition if job.state.aligned else None, restore=[feed])
    results = _rebuild(job, change, {feed.name})
    if isinstance(results.get(feed.name), MigrationError):
        return _reported(results)
    exports.release(export, delete_files=False)
    notice = Notice(plan.name, f"Partition {export.key} is back to {export.rows:,} rows.")
    return [*_reported(results), notice]


def _rebuild(job: TableJob, change: Change, names: set[FeedName]) -> Results:
    try:
        return job.migration.retrying(lambda: regroup(job, change))
    except MigrationError as error:
        return dict.fromkeys(names, error)


def _reported(results: Results) -> list[Outcome]:
    return [
        result if isinstance(result, Imported) else Failed(table, (), f"Partition {key}: {result}")
        for (table, key), result in results.items()
    ]


def _jobs(
    migration: Migration, catalogue: Catalogue, scope: Scope, *, removes_rows: bool = False
) -> Iterator[tuple[TableJob, list[Outcome]]]:
    found = survey(migration, catalogue, scope.tables)
    upgrade_checksums(migration, found)
    if found.problems:
        raise next(iter(found.problems.values()))
    if removes_rows:
        refuse_replaced_source(migration, found)
    for state in found.targets:
        if state.plan.target.uuid and state.plan.mode is not Mode.APPEND:
            if state.plan.statements:
                raise MigrationError(
                    f"The columns of {state.plan.name} have changed. Use `run` first."
                )
            outcomes: list[Outcome] = []
            yield TableJob(migration, state, {}, outcomes.append), outcomes
