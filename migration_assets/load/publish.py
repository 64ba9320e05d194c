"""Writes checked rows to the live table, reads them back, and records them.

A write is proved by the hashes of its parts. Where there are none, or they prove nothing, the
partition is scanned. A write that cannot be proved raises, so that nothing records it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from migration_assets.load.job import TableJob
from migration_assets.load.losses import keep_if_shrinking
from migration_assets.load.target_columns import endangered_values, target_only_columns
from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.commit_record import CommitRecord, Intent, Lineage, ShardChecksum
from migration_assets.model.errors import (
    CancelledError,
    MigrationError,
    ReadBackError,
    TransientError,
)
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Failed
from migration_assets.model.partition import WHOLE_TABLE, PartChange, PartitionState, ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.plan.survey import group_by_partition
from migration_assets.targets.base import PartitionLock, PendingAppend, Scratch

PartitionStates = Mapping[ShardPartition, PartitionState]


class BusyError(TransientError):
    """Others have written to a partition since it was judged. Nothing of ours was written."""

    def __init__(self, job: TableJob) -> None:
        super().__init__(f"Others keep inserting into {job.plan.target.name}, or updating it.")


class LiveWrite:
    """One write of a scratch table's partitions.

    `judged` is the live table as the loader found that it may change it. `expected` is what each
    slot is to hold afterwards, or None for just what the scratch table holds.
    """

    def __init__(
        self,
        job: TableJob,
        scratch: Scratch,
        ids: Collection[str],
        judged: PartitionStates,
        expected: Mapping[ShardPartition, Checksum] | None,
    ) -> None:
        self._job, self._scratch, self._ids, self._expected = job, scratch, ids, expected
        self._judged = {
            shard_partition: state
            for shard_partition, state in judged.items()
            if shard_partition.partition in ids
        }
        self._staged = scratch.shard_partitions(ids)
        # The live slots just before the write.
        self.before: PartitionStates = {}

    def swap(self, lock: PartitionLock) -> PartitionStates:
        """Replaces the partitions. Returns the live slots that hold our rows and no others."""
        job, backup = self._job, self._back_up(lock)
        watch = self._last_look()
        try:
            self._scratch.publish(self._staged, self.before)
        except MigrationError:
            with suppress(MigrationError):  # It may have been carried out all the same.
                self._report_lost_inserts(watch.changes())
            raise
        changes = watch.changes()
        self._report_lost_inserts(changes)
        live = job.live.shard_partitions(self._ids)
        if not job.plan.target.engine.has_parts:
            self._check_exchange(live)
        elif unproved := watch.unproved(changes, replacing=True):
            try:
                self._scan(unproved)
            except TransientError:
                if backup and not any(change.has_other_rows for change in changes.values()):
                    self._put_back(backup(), unproved, live)
                raise
        return _holding_no_more(live, self._staged)

    def attach(self) -> PartitionStates:
        """Adds a batch of changed rows. Returns the live slots that others did not add to."""
        job, watch = self._job, self._last_look()
        job.migration.target.change_applier().attach(job.plan, self._scratch, self._staged)
        unproved = watch.unproved(watch.changes(), replacing=False)
        live = job.live.shard_partitions(self._ids)
        self._scan(unproved)
        return _holding_no_more(live, self._staged, self.before)

    def _back_up(self, lock: PartitionLock) -> Callable[[], Scratch] | None:
        """Links the live parts into a spare table. Returns a way to that table, if there is one."""
        if not self._job.live.publisher().has_part_hashes:
            return None
        if not self._judged:
            return lock.another_scratch
        spare = lock.another_scratch()
        try:
            spare.link_live(self._judged)
        except (CancelledError, TransientError):
            raise
        except MigrationError:
            return None  # The server links no parts that await a patch. They can be loaded again.
        return lambda: spare

    def _put_back(self, backup: Scratch, ids: Collection[str], live: PartitionStates) -> None:
        held = backup.shard_partitions(ids)
        if held.keys() >= {
            shard_partition for shard_partition in self.before if shard_partition.partition in ids
        }:
            backup.publish(held, {s: state for s, state in live.items() if s.partition in ids})

    def _last_look(self) -> "_PartWatch":
        # In this order, an insert shows either in the slots or as a part that was not listed.
        watch = _PartWatch(self._job, self._ids, self._scratch, self._staged)
        self.before = self._job.live.shard_partitions(self._ids)
        # An update does no harm, unless it fills a column that the write would blank.
        minds_updates = bool(target_only_columns(self._job))
        for shard_partition, now in self.before.items():
            then = self._judged.get(shard_partition)
            if _has_gained_rows(now, then) or (minds_updates and now != then):
                raise BusyError(self._job)
        return watch

    def _check_exchange(self, live: PartitionStates) -> None:
        """A table without parts was exchanged whole, so the scratch table now has its old rows."""
        old = self._scratch.shard_partitions()
        is_busy = any(
            _has_gained_rows(now, self.before.get(shard_partition))
            for shard_partition, now in old.items()
        )
        try:
            self._scan(self._ids)
        except ReadBackError:
            if len(_holding_no_more(live, self._staged)) == len(live):
                self._exchange_back(old, live)
            elif is_busy:  # Others have inserted into both tables.
                self._report_lost(WHOLE_TABLE)
            raise
        if is_busy:
            self._exchange_back(old, live)
            raise BusyError(self._job)

    def _exchange_back(self, old: PartitionStates, live: PartitionStates) -> None:
        self._scratch.publish(old, live)
        if any(
            _has_gained_rows(now, live.get(s))
            for s, now in self._scratch.shard_partitions().items()
        ):
            self._report_lost(WHOLE_TABLE)

    def _report_lost_inserts(self, changes: Mapping[ShardPartition, PartChange]) -> None:
        for shard_partition, change in changes.items():
            if parts := change.lost_inserts:
                names = ", ".join(part.name for part in parts)
                self._report_lost(shard_partition.partition, f" They were in the part {names}.")

    def _report_lost(self, partition: str, where: str = "") -> None:
        """Fails the run at once. A retry would find the partition equal, and hide the loss."""
        plan = self._job.plan
        if plan.mode is not Mode.OVERWRITE:
            message = (
                f"Somebody inserted rows into partition {partition} of {plan.target.name} in the "
                f"instant before it was replaced, and those rows are lost.{where} Insert them "
                "again, and keep other writers off this table until the cutover."
            )
            self._job.report(Failed(plan.name, (), message))

    def _scan(self, ids: Collection[str]) -> None:
        """Raises unless these live partitions hold the expected rows."""
        if not ids:
            return
        job, expected = self._job, self._expected
        instant = job.instant() if job.plan.target.has_ttl else None
        if expected is None or instant:
            expected = self._scratch.checksums(job.plan.written, final=True, instant=instant)
        found = job.live.checksums(job.plan.written, ids, instant=instant)
        for shard_partition in sorted({*expected, *found}):
            comparison = Comparison(
                expected.get(shard_partition, EMPTY), found.get(shard_partition, EMPTY)
            )
            if shard_partition.partition in ids and not comparison.equal:
                raise ReadBackError(
                    f"Partition {shard_partition.partition} of {job.plan.target.name} did not "
                    "read back as "
                    f"it was written: {comparison}. {job.live.publisher().read_back_remedy}"
                )


def deliver(
    job: TableJob,
    pending_append: PendingAppend,
    shard_partitions: PartitionStates,
    skipping: Collection[ShardPartition],
) -> bool:
    """Appends a parcel's rows. Returns whether their parts prove it; if not, the caller scans."""
    staged = {
        shard_partition: state
        for shard_partition, state in shard_partitions.items()
        if shard_partition not in skipping
    }
    ids = {shard_partition.partition for shard_partition in staged}
    watch = _PartWatch(job, ids, pending_append, staged)
    pending_append.deliver(skipping)
    return not watch.unproved(watch.changes(), replacing=False)


class _PartWatch:
    """Lists the parts of both tables ahead of a write, to compare the live table's afterwards."""

    def __init__(
        self,
        job: TableJob,
        ids: Collection[str],
        table: Scratch | PendingAppend,
        shard_partitions: PartitionStates,
    ) -> None:
        self._publisher, self._ids, self._shard_partitions = (
            job.live.publisher(),
            ids,
            shard_partitions,
        )
        self._before, self._staged = self._publisher.parts(ids, table)

    def changes(self) -> dict[ShardPartition, PartChange]:
        after, _ = self._publisher.parts(self._ids)
        return {
            shard_partition: PartChange(
                *(parts.get(shard_partition, []) for parts in (self._staged, self._before, after))
            )
            for shard_partition in {*self._shard_partitions, *self._staged, *self._before, *after}
        }

    def unproved(
        self, changes: Mapping[ShardPartition, PartChange], *, replacing: bool
    ) -> set[str]:
        """Returns the partitions whose parts do not prove the write."""
        if not self._publisher.has_part_hashes:
            return set(self._ids)
        return {
            shard_partition.partition
            for shard_partition, change in changes.items()
            if change.staged_rows
            != (
                self._shard_partitions[shard_partition].rows
                if shard_partition in self._shard_partitions
                else 0
            )
            or not change.has_arrived
            or (replacing and not change.has_replaced)
        }


def _has_gained_rows(now: PartitionState, before: PartitionState | None) -> bool:
    if before is None:
        return True
    return (
        now.blocks[1] > before.blocks[1] if now.blocks and before.blocks else now.rows > before.rows
    )


def _holding_no_more(
    live: PartitionStates, *written: PartitionStates
) -> dict[ShardPartition, PartitionState]:
    """An insert right after the write must not pass for ours."""
    most = Counter[ShardPartition]()
    for shard_partitions in written:
        most.update(
            {shard_partition: state.rows for shard_partition, state in shard_partitions.items()}
        )
    return {
        shard_partition: state
        for shard_partition, state in live.items()
        if state.rows <= most[shard_partition]
    }


def draft_commit(
    job: TableJob,
    partition: str,
    lineages: Sequence[Lineage],
    staged: Mapping[ShardPartition, Checksum],
) -> CommitRecord:
    shard_checksums = {
        s.shard: ShardChecksum(checksum=f) for s, f in staged.items() if s.partition == partition
    }
    return CommitRecord(
        partition=partition,
        origins=job.origins,
        fields=job.plan.written,
        lineages=tuple(lineages),
        shard_checksums=shard_checksums,
        position=_position(job, lineages),
    )


def _position(job: TableJob, lineages: Sequence[Lineage]) -> str:
    """Only rows of the version that was listed are known to have all changes up to that look."""
    source_partition = job.source_partition(lineages[0].name) if len(lineages) == 1 else None
    if (
        not source_partition
        or lineages[0].restored
        or lineages[0].source_version != source_partition.version
    ):
        return ""
    return (
        source_partition.partition.position
        and source_partition.plan.row_basis + source_partition.partition.position
    )


@dataclass(frozen=True)
class Published:
    # The live slots that hold our rows and no others.
    shard_partitions: PartitionStates
    # The partitions that were left as they are, each with the reason.
    refused: dict[str, MigrationError]


def publish(
    job: TableJob,
    lock: PartitionLock,
    drafts: Sequence[CommitRecord],
    judged: PartitionStates,
    earlier: Mapping[str, CommitRecord],
    *,
    refreshed: Iterable[Lineage] | None = None,
    adding: bool = False,
) -> Published:
    """Writes the claim's scratch table to the live one, under every rule that protects its rows.

    `judged` is what the caller found that it may replace, and `earlier` has its receipts.
    `refreshed` has the source partitions that were read anew; by default, all that the drafts name.
    With `adding`, the scratch table is a batch of changed rows, which is attached.
    """
    ids = {draft.partition for draft in drafts}
    judged = {
        shard_partition: state
        for shard_partition, state in judged.items()
        if shard_partition.partition in ids
    }
    refused = endangered_values(job, judged, lock.scratch if adding else None)
    drafts, ids = [d for d in drafts if d.partition not in refused], ids - refused.keys()
    if not drafts:
        return Published({}, refused)
    replaced = {
        lineage.name: lineage
        for key in ids & earlier.keys()
        if job.is_same_source(earlier[key].origins)
        for lineage in earlier[key].lineages
    }
    for lineage in (f for d in drafts for f in d.lineages) if refreshed is None else refreshed:
        keep_if_shrinking(job, replaced.get(lineage.name), lineage)
    expected = {
        ShardPartition(d.partition, n): s.checksum
        for d in drafts
        for n, s in d.shard_checksums.items()
    }
    write = LiveWrite(job, lock.scratch, ids, judged, expected)
    intent = job.commits.announce(Intent(commits=tuple(drafts)))
    try:
        ours = write.attach() if adding else write.swap(lock)
    except BusyError:
        job.commits.withdraw([intent])
        raise
    if not adding:
        drafts = [_noting_replaced(d, write.before, earlier.get(d.partition)) for d in drafts]
    record(job, drafts, ours)
    job.commits.withdraw([intent])
    return Published(ours, refused)


def record(
    job: TableJob, drafts: Sequence[CommitRecord], live: Mapping[ShardPartition, PartitionState]
) -> None:
    states = group_by_partition(live)
    for draft in drafts:
        shard_checksums = dict(draft.shard_checksums)
        for shard_partition, state in states[draft.partition].items():
            share = shard_checksums.get(shard_partition.shard, ShardChecksum(checksum=Checksum()))
            shard_checksums[shard_partition.shard] = replace(
                share, blocks=state.blocks, rows=state.rows, version=state.version
            )
        job.commits.write(replace(draft, shard_checksums=shard_checksums))


def _noting_replaced(
    draft: CommitRecord, live: Mapping[ShardPartition, PartitionState], earlier: CommitRecord | None
) -> CommitRecord:
    shard_checksums = dict(draft.shard_checksums)
    for shard, share in draft.shard_checksums.items():
        state = live.get(ShardPartition(draft.partition, shard))
        if state and state.blocks:
            before = earlier.shard_checksums.get(shard) if earlier else None
            lowest, rows = (before.replaced if before else None) or (state.blocks[0], 0)
            shard_checksums[shard] = replace(
                share, replaced=(min(lowest, state.blocks[0]), rows + state.rows)
            )
    return replace(draft, shard_checksums=shard_checksums)


def discard_superseded(
    job: TableJob, manifests: Collection[Manifest], sparing: Iterable[Lineage] = ()
) -> None:
    spared = {layer.attempt for manifest in manifests for layer in manifest.layers}
    spared |= {attempt for lineage in sparing for attempt in (lineage.attempt, lineage.base)}
    for table in {manifest.table for manifest in manifests}:
        attempts = {m.partition: m.attempt for m in manifests if m.table == table}
        job.exports(table).discard_before(attempts, spared)
