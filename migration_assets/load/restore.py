"""Prunes partitions that have left the source, and restores rows that were removed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from migration_assets.load import publish as publishing
from migration_assets.load.checksum_upgrade import upgrade_checksums
from migration_assets.load.job import Results, SourcePartitionId, TableJob, lineage_of
from migration_assets.load.losses import keep_rows
from migration_assets.load.ownership import ForeignRowsError, Ownership
from migration_assets.load.repartition import Change, repartition
from migration_assets.load.source_change import refuse_replaced_source
from migration_assets.migration import Migration
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.checksum import total
from migration_assets.model.commit_record import CommitRecord, Lineage
from migration_assets.model.errors import MigrationError, UsageError
from migration_assets.model.outcome import Comparison, Failed, Imported, Notice, Outcome, Pruned
from migration_assets.model.plan import Mode, TablePlan
from migration_assets.plan.scope import Scope, StateStore
from migration_assets.plan.survey import survey
from migration_assets.staging.exports import KeptCopy, KeptExport


def restore_copy(job: TableJob, copy: KeptCopy) -> int:
    """Publishes the copy's rows, and returns how many rows the partition then has."""
    plan, lineage, key = job.plan, replace(copy.lineage, restored=True), copy.lineage.partition
    stored, publisher = {c.name for c in plan.target.stored_columns}, job.live.publisher()
    with job.lock([key]) as lock:
        live, commit = job.live.shard_partitions([key]), job.commits.read(key)
        is_shared = commit and any(other.name != lineage.name for other in commit.lineages)
        if plan.shared or is_shared or not job.state.aligned:
            raise _by_hand(copy, "It shares its target partitions with others")
        if not stored.issuperset(field.name for field in copy.fields):
            raise _by_hand(copy, "A column has been renamed or dropped since")
        if not Ownership(job).may_replace(live, commit):
            raise ForeignRowsError(job, key)
        publisher.load_copy(lock.scratch, copy.table, [n for n in copy.columns if n in stored])
        loaded = total(lock.scratch.checksums(copy.fields, final=True).values())
        if loaded != copy.checksum:
            raise _by_hand(copy, f"Its copy has changed: {Comparison(copy.checksum, loaded)}")
        # Such a table cannot be reloaded, so it keeps its later changes and its place in the log.
        carries_on = commit if plan.source.skipped_changes else None
        if carries_on:
            publisher.overlay_live(lock.scratch, key)
        staged = lock.scratch.checksums(plan.written, final=True)
        if carries_on:
            whole = total(staged.values())
            lineage = replace(
                carries_on.lineages[0], checksum=whole, transformed=lineage.transformed and whole
            )
        draft = publishing.draft_commit(job, key, [lineage], staged)
        draft = replace(draft, position=carries_on.position if carries_on else "")
        earlier = {key: commit} if commit else {}
        for error in publishing.publish(
            job, lock, [draft], live, earlier, refreshed=()
        ).refused.values():
            raise error
    return draft.checksum.rows


def _by_hand(copy: KeptCopy, reason: str) -> MigrationError:
    return MigrationError(
        f"{reason}, so it cannot be restored. Its rows are in the table {copy.table} on the "
        "target: copy them back with SQL of your own."
    )


def prune(
    migration: Migration, catalogue: Catalogue, scope: Scope, state_store: StateStore
) -> Iterator[list[Outcome]]:
    """Removes only rows that we wrote. Their last export stays for a week."""
    for job, outcomes in _jobs(migration, catalogue, scope, removes_rows=True):
        records = state_store.records([plan.name for plan in job.state.plans])
        keys = {
            (table, r.partition): key for table, own in records.items() for key, r in own.items()
        }
        commits = [r for r in job.commits.read_for(None).values() if job.is_same_source(r.origins)]
        groups: dict[str | None, list[Lineage]] = defaultdict(list)
        for lineage in _vanished(job, scope, commits):
            if not scope.partitions or scope.partitions & {
                lineage.partition,
                keys.get(lineage.name),
            }:
                groups[lineage.partition if job.state.aligned else None].append(lineage)
        for group, lineages in groups.items():
            outcomes.extend(_remove(job, group, lineages, keys))
        for commit in commits if scope.partitions else ():
            outcomes.extend(_release_holds(job, scope, commit))
        yield outcomes


def _vanished(job: TableJob, scope: Scope, commits: list[CommitRecord]) -> list[Lineage]:
    """A partition or table that the file merely leaves out has not vanished."""
    source = job.migration.source
    listed = source.partitions([plan.source for plan in job.state.plans])
    lineages = {lineage.name: lineage for commit in commits for lineage in commit.lineages}.values()
    others = {lineage.table for lineage in lineages} - listed.keys()
    dropped = others - set(source.describe(others).names)
    return [
        lineage
        for lineage in lineages
        if lineage.table in dropped
        or (
            lineage.table in scope.tables & listed.keys()
            and lineage.partition not in listed[lineage.table]
        )
    ]


def _remove(
    job: TableJob, group: str | None, lineages: list[Lineage], keys: dict[SourcePartitionId, str]
) -> list[Outcome]:
    for lineage in lineages:
        keep_rows(job, lineage, keys.get(lineage.name, lineage.partition))
    names = {lineage.name for lineage in lineages}
    results = _rebuild(job, Change(group, remove=names), names)
    pruned = [Pruned(name[0], keys.get(name, name[1])) for name in sorted(names - results.keys())]
    return [*_reported(results), *pruned]


def _release_holds(job: TableJob, scope: Scope, commit: CommitRecord) -> list[Outcome]:
    """Naming a restored partition accepts the loss that the restore took back."""
    source_partitions = (
        job.source_partition(lineage.name) for lineage in commit.lineages if lineage.restored
    )
    held = {f.name: f for f in source_partitions if f and scope.choose(f.plan.name, [f.partition])}
    if held:
        lineages = tuple(
            replace(f, restored=False) if f.name in held else f for f in commit.lineages
        )
        job.commits.write(replace(commit, lineages=lineages))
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
                source_partition = job.source_partition((plan.name, export.partition))
                names = (
                    source_partition.partition.names
                    if source_partition
                    else {export.key, export.partition}
                )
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
    if export.target == job.commits.root:
        return True
    if export.copy or job.migration.source_record.is_shared:
        return False
    manifest = job.exports(plan.name).intact(export.partition, export.attempt)
    return not export.target or (manifest is not None and manifest.config_hash == plan.config_hash)


def _restore(job: TableJob, plan: TablePlan, export: KeptExport) -> list[Outcome]:
    exports = job.exports(plan.name)
    if copy := export.copy:
        try:
            rows = job.migration.retrying(lambda: restore_copy(job, copy))
        except MigrationError as error:
            return _reported({copy.lineage.name: error})
        exports.release(export, delete_files=False)
        job.live.publisher().drop_copy(copy.table)
        return [Notice(plan.name, f"Partition {export.key} is back to {rows:,} rows.")]
    manifest = exports.intact(export.partition, export.attempt)
    if manifest is None:
        return [Failed(plan.name, (), f"The kept export of partition {export.key} has lost files.")]
    lineage: Lineage = replace(lineage_of(plan, manifest, set()), restored=True)
    change = Change(export.partition if job.state.aligned else None, restore=[lineage])
    results = _rebuild(job, change, {lineage.name})
    if isinstance(results.get(lineage.name), MigrationError):
        return _reported(results)
    exports.release(export, delete_files=False)
    notice = Notice(plan.name, f"Partition {export.key} is back to {export.rows:,} rows.")
    return [*_reported(results), notice]


def _rebuild(job: TableJob, change: Change, names: set[SourcePartitionId]) -> Results:
    try:
        return job.migration.retrying(lambda: repartition(job, change))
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
