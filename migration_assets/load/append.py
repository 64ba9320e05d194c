"""Appends a source partition beside other rows, exactly once.

Announce, seal, deliver, record. Whoever claims the partition next finishes a sealed parcel.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace

from migration_assets.load.check import CollapseError, Loaded
from migration_assets.load.export import export_one
from migration_assets.load.job import Results, SourcePartition, TableJob, lineage_of
from migration_assets.load.publish import LiveWrite, PartitionStates, deliver, discard_superseded
from migration_assets.load.transforms import conflict_errors, settle_conflicts, shape
from migration_assets.model.checksum import EMPTY, total
from migration_assets.model.commit_record import (
    Delivery,
    Lineage,
    as_loaded,
    is_current,
    rejected_rows_of,
)
from migration_assets.model.errors import MigrationError, ReadBackError, TransientError
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Imported
from migration_assets.model.partition import ShardPartition
from migration_assets.model.transforms import RejectedRows, TransformedExport
from migration_assets.plan.survey import target_version
from migration_assets.targets.base import PartitionLock, PendingAppend


def without_conflicts(
    job: TableJob, lock: PartitionLock, lineage: Lineage, earlier: tuple[RejectedRows, ...]
) -> Lineage:
    """Settles those of the claim's scratch table, and adds what that sets aside to the feed."""
    plan, scratch = job.plan, lock.scratch
    if not plan.unique_key:
        return lineage
    displaced = settle_conflicts(
        job,
        lock,
        scratch,
        {shard_partition.partition for shard_partition in scratch.shard_partitions()},
    )
    for error in conflict_errors(job, displaced).values():
        raise error
    if plan.target.engine.merges_rows and not plan.rows_may_combine:
        stored, final = (
            total(scratch.checksums(plan.written, final=flag).values()) for flag in (False, True)
        )
        if stored != final:
            raise CollapseError(plan, Comparison(stored, final))
    return replace(lineage, displaced=(*earlier, *displaced.values()))


class MissingRowsError(MigrationError):
    """The target lacks some of an export's rows."""


def finish_delivery(
    job: TableJob,
    lock: PartitionLock,
    pending_append: PendingAppend,
    delivery: Delivery,
    manifest: Manifest | None,
    checked: PartitionStates | None,
) -> None:
    """`checked` is what the parcel held when it was sealed, or None if an earlier try left it."""
    waiting = pending_append.shard_partitions()
    if checked is not None and _rows(waiting) != _rows(checked):
        # Its announcement stays, since a newer run may have taken the parcel.
        pending_append.drop()
        raise TransientError(f"The rows to append to {job.plan.target.name} left their table.")
    if job.plan_for(delivery.lineage).replaces_conflicts:
        ids, merged = (
            {shard_partition.partition for shard_partition in waiting},
            lock.another_scratch(),
        )
        judged = job.live.shard_partitions(ids)
        job.migration.target.transformer().merge(job.plan, merged, pending_append)
        LiveWrite(job, merged, ids, judged, None).swap(lock)
    else:
        before = {
            ShardPartition(partition, shard): number for partition, shard, number in delivery.before
        }
        arrived = pending_append.arrived(before, manifest) if checked is None else set()
        if not deliver(job, pending_append, waiting, arrived) or checked is None:
            skipped = _with_no_insert(job, waiting.keys() - arrived, before)
            _read_back(
                job, pending_append, delivery, manifest, skipped, skipped == (checked or {}).keys()
            )
    _record(job, pending_append, delivery)


def find_delivered(job: TableJob, manifest: Manifest, lineage: Lineage) -> Comparison:
    """Scans the target for an export's rows, and raises if it lacks any."""
    if isinstance(manifest, TransformedExport) and job.plan.unique_key:
        manifest = replace(manifest, displaced=job.commits.displaced(job.plan, lineage))
    comparison = Comparison(
        *job.live.rows_present(manifest, lineage.targets, instant=job.instant())
    )
    if not comparison.equal:
        raise _missing(lineage, str(comparison))
    return comparison


def _read_back(
    job: TableJob,
    pending_append: PendingAppend,
    delivery: Delivery,
    manifest: Manifest | None,
    skipped: set[ShardPartition],
    is_all_skipped: bool,
) -> None:
    error = None
    # Rows may expire as they arrive, so with a TTL only a scan can tell.
    if skipped and not job.plan.target.has_ttl:
        error = _missing(delivery.lineage, f"partition {min(skipped).partition} got none")
    elif manifest:
        try:
            find_delivered(job, manifest, delivery.lineage)
        except MissingRowsError as missing:
            error = missing
    if not error:
        return
    is_still_waiting = not skipped.isdisjoint(pending_append.shard_partitions())
    if skipped and (is_still_waiting or is_all_skipped):
        if not is_still_waiting:
            pending_append.drop()
        raise ReadBackError(
            f"{job.plan.target.name} accepted an append, but partition {min(skipped).partition} "
            "got none of its rows. The next run delivers them again."
        )
    # Some rows have arrived, and the record keeps them from arriving twice.
    _record(job, pending_append, delivery)
    raise error


def _missing(lineage: Lineage, how: str) -> MissingRowsError:
    return MissingRowsError(
        f"Appended rows are missing or altered on the target: {how}. To deliver them "
        f"again, drop the target partitions that hold the rest: {', '.join(lineage.targets)}."
    )


def _with_no_insert(
    job: TableJob,
    shard_partitions: Collection[ShardPartition],
    before: Mapping[ShardPartition, int],
) -> set[ShardPartition]:
    live = (
        job.live.shard_partitions(
            {shard_partition.partition for shard_partition in shard_partitions}
        )
        if shard_partitions
        else {}
    )
    grown = {s for s, now in live.items() if now.blocks and now.blocks[1] > before.get(s, -1)}
    return set(shard_partitions) - grown


def _rows(shard_partitions: PartitionStates) -> dict[ShardPartition, int]:
    return {shard_partition: state.rows for shard_partition, state in shard_partitions.items()}


def _record(job: TableJob, pending_append: PendingAppend, delivery: Delivery) -> None:
    job.commits.record_delivery(delivery)
    pending_append.drop()
    job.commits.withdraw_delivery(pending_append.token)


_CHANGED = (
    "Rows that were appended have since changed or gone on the source, and `mode: append` only "
    "adds. To start again, drop the target partitions that hold them: {targets}."
)


_RESHAPED = (
    "Its rows were appended under another transform, add_columns or unique_key, and `mode: append` "
    "only adds. Put the settings back, or drop the target partitions that hold them: {targets}."
)


def append(job: TableJob, source_partition: SourcePartition) -> Results:
    started, key = time.monotonic(), source_partition.id
    names = None if job.plan.unique_key else [f"{source_partition.plan.name}/{key}"]
    with job.lock(names) as lock:
        for pending_append in lock.pending_appends():
            _recover(job, lock, pending_append)
        last = job.commits.delivery(*source_partition.name) or _mirrored_before(
            job, source_partition
        )
        if last and not job.is_same_source(last.origins):
            raise MigrationError(
                f"A migration from {last.origins[0]} has appended a table of this name through the "
                "same staging folder. Give each source a folder of its own."
            )
        previous = last if last and not _was_dropped(job, last) else None
        old = (
            job.exports(source_partition.plan.name).intact(key, previous.lineage.attempt)
            if previous
            else None
        )
        if previous and previous.lineage.transforms != source_partition.plan.transforms_key:
            raise MigrationError(_RESHAPED.format(targets=", ".join(previous.lineage.targets)))
        export = (
            old
            if old and _is_unchanged(job, source_partition, old)
            else export_one(job, source_partition)
        )
        if export is None:
            return {}
        discard_superseded(job, [export], [last.lineage] if last else [])
        is_as_before = (
            previous and export is old and is_current(source_partition.plan, previous.lineage)
        )
        if old and previous:
            old = as_loaded(source_partition.plan, previous.lineage, old)
        manifest = old if old and is_as_before else shape(job, source_partition.plan, lock, export)
        comparison, has_added, lineage = _deliver(
            job, source_partition, lock, manifest, old, previous, last
        )
    discard_superseded(job, [manifest])
    version = target_version(
        job.plan, job.live.shard_partitions([key] if job.state.aligned else None)
    )
    seconds = time.monotonic() - started
    imported = Imported(
        source_partition.plan,
        source_partition.partition,
        source_partition.version,
        version,
        comparison,
        seconds,
        manifest if has_added else None,
        rejected_rows_of(lineage, {}),
    )
    return {source_partition.name: imported}


def _mirrored_before(job: TableJob, source_partition: SourcePartition) -> Delivery | None:
    """Rows that arrived under another mode count as delivered."""
    key = source_partition.id if job.state.aligned else None
    for commit in job.commits.read_for(key).values():
        for lineage in commit.lineages:
            if lineage.name == source_partition.name and job.is_same_source(commit.origins):
                return Delivery(
                    origins=commit.origins,
                    lineage=lineage,
                    sequence=0,
                    fields=commit.fields,
                    before=(),
                )
    return None


def _was_dropped(job: TableJob, delivery: Delivery) -> bool:
    """Whether its target partitions are gone, and not because all its rows have expired."""
    lineage = delivery.lineage
    if job.live.shard_partitions(lineage.targets):
        return False
    old = job.plan.target.has_ttl and job.exports(lineage.table).intact(
        lineage.partition, lineage.attempt
    )
    return not old or job.live.rows_present(old, lineage.targets, instant=job.instant())[0].rows > 0


def _refuse_second_delivery(job: TableJob, manifest: Manifest, receiving: set[str]) -> None:
    if job.live.rows_present(manifest, receiving, instant=None)[1].rows:
        raise MigrationError(
            "Some of these rows were appended before and would arrive twice: the staging folder "
            "has lost its receipts, or the source has a new partition key. Restore the receipts, "
            f"or drop the target partitions that hold the rows: {', '.join(sorted(receiving))}."
        )


def _is_unchanged(job: TableJob, source_partition: SourcePartition, old: Manifest) -> bool:
    if (
        old.fields != source_partition.plan.fields
        or not old.is_comparable
        or job.must_export(source_partition)
    ):
        return False
    now = job.checksum_source(source_partition.plan, [old.partition])
    return (
        now.get(old.partition, EMPTY) == old.checksum
        and source_partition.name not in job.distrusted
    )


def _deliver(
    job: TableJob,
    source_partition: SourcePartition,
    lock: PartitionLock,
    manifest: Manifest,
    old: Manifest | None,
    previous: Delivery | None,
    last: Delivery | None,
) -> tuple[Comparison, bool, Lineage]:
    scratch = lock.scratch
    targets = set(previous.lineage.targets if previous else ())
    changed = MigrationError(_CHANGED.format(targets=", ".join(sorted(targets))))
    if previous is None:
        comparison = Loaded(job, source_partition.plan, scratch, [manifest]).check_whole(manifest)
    elif manifest.checksum.rows > previous.lineage.written.rows:
        if not old or old.fields != manifest.fields or not old.is_comparable:
            raise changed
        scratch.load_additions(manifest, old)
        added = total(scratch.checksums(manifest.fields, final=False).values())
        comparison = Comparison(manifest.checksum, previous.lineage.written + added)
        if not comparison.equal:
            raise changed
    else:
        has_same_columns = previous.fields == manifest.fields
        if manifest.checksum.rows < previous.lineage.written.rows or (
            has_same_columns and manifest.checksum != previous.lineage.written
        ):
            raise changed
        comparison = find_delivered(job, manifest, previous.lineage)
    staged = scratch.shard_partitions()
    receiving = {shard_partition.partition for shard_partition in staged}
    lineage = lineage_of(source_partition.plan, manifest, targets | receiving)
    lineage = without_conflicts(job, lock, lineage, previous.lineage.displaced if previous else ())
    live = job.live.shard_partitions(receiving)
    if live and not last and job.may_have_arrived(source_partition):
        _refuse_second_delivery(job, manifest, receiving)
    delivery = Delivery(
        origins=job.origins,
        lineage=lineage,
        sequence=last.sequence + 1 if last else 1,
        fields=manifest.fields,
        before=tuple(
            (*shard_partition, state.blocks[1])
            for shard_partition, state in live.items()
            if state.blocks
        ),
    )
    # Sealing even an empty table proves that the claim is still ours.
    if staged or manifest is not old:
        job.commits.announce_delivery(scratch.token, delivery)
        checked = scratch.shard_partitions() if job.plan.unique_key else staged
        finish_delivery(job, lock, scratch.seal(), delivery, manifest, checked)
    return comparison, bool(staged), lineage


def _recover(job: TableJob, lock: PartitionLock, pending_append: PendingAppend) -> None:
    delivery = job.commits.pending_delivery(pending_append.token)
    if delivery is None:
        raise MigrationError(
            f"An append that was cut short left the table {pending_append.token}_sealed on the "
            "target, "
            "and the staging folder no longer says what it is. Restore the folder's receipts."
        )
    lineage = delivery.lineage
    manifest = job.exports(lineage.table).intact(lineage.partition, lineage.attempt)
    plan = job.plan_for(lineage)
    if lineage.transforms != plan.transforms_key:
        raise MigrationError(
            f"An append of {lineage.table} was cut short, and its transform, add_columns or "
            "unique_key has changed since. Put the settings back until a run has finished it."
        )
    finish_delivery(
        job, lock, pending_append, delivery, manifest and as_loaded(plan, lineage, manifest), None
    )
