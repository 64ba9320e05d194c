"""Applies changed rows to partitions, each from the position in its receipt.

A patch replaces every row that has a changed key, so applying one twice does no harm. Receipts
follow by arithmetic: what was there, less the rows superseded, plus those that were loaded.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from migration_assets.load import publish as publishing
from migration_assets.load.check import CollapseError, Loaded
from migration_assets.load.export import manifest_of
from migration_assets.load.job import Results, SourcePartition, TableJob, lineage_of
from migration_assets.load.ownership import Ownership
from migration_assets.load.repartition import Change, repartition
from migration_assets.load.replace import mirror
from migration_assets.load.transforms import shape
from migration_assets.model.cdc import Patch, Sums
from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.commit_record import CommitRecord
from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.manifest import Manifest, Snapshot
from migration_assets.model.outcome import Comparison, Imported, Notice
from migration_assets.model.partition import ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.plan.survey import group_by_partition, target_version
from migration_assets.staging.keys import folder, new_attempt
from migration_assets.targets.base import PartitionLock

# Past this many changed keys, reloading a partition takes less time and memory.
MOST_KEYS = 1_000_000
_BATCH_KEYS, _BATCH_PARTITIONS = 100_000, 50


@dataclass(frozen=True)
class _Start:
    position: str
    keys: int
    # None for a partition that began after the first load.
    commit: CommitRecord | None


def sort_out(
    job: TableJob, source_partitions: Sequence[SourcePartition]
) -> tuple[list[list[SourcePartition]], list[SourcePartition]]:
    """Batches to patch, and the partitions to load whole."""
    batches, whole, size = list[list[SourcePartition]](), [], math.inf
    for source_partition in source_partitions:
        has_rows = bool(job.state.watched(source_partition.id))
        start = _start(job, source_partition, has_rows=has_rows)
        if start is None and not (
            _is_irreplaceable(job) and (has_rows or job.commits.read(source_partition.id))
        ):
            whole.append(source_partition)
            continue
        keys = start.keys if start else 0
        if size + keys > _BATCH_KEYS or len(batches[-1]) == _BATCH_PARTITIONS:
            batches.append([])
            size = 0
        batches[-1].append(source_partition)
        size += keys
    return batches, whole


def is_quick(job: TableJob, source_partition: SourcePartition) -> bool:
    """Whether it can be patched with no scan of the whole partition."""
    shard_partitions = job.state.watched(source_partition.id)
    start = _start(job, source_partition, has_rows=bool(shard_partitions))
    return start is not None and (start.commit is None or start.commit.describes(shard_partitions))


def patch(job: TableJob, source_partitions: Sequence[SourcePartition]) -> Results:
    prefix, bucket = patches_folder(job) + folder(new_attempt()), job.migration.bucket
    try:
        with job.lock([source_partition.id for source_partition in source_partitions]) as lock:
            results = _Patching(job, source_partitions, lock, prefix).run()
    except (BadExportError, CollapseError) as error:
        if _is_irreplaceable(job):
            raise
        job.report(Notice(job.plan.name, f"Reloading instead of applying changes. {error}"))
        results = {}
    finally:
        bucket.delete(file.key for file in bucket.files(prefix))
    for source_partition in (
        source_partition
        for source_partition in source_partitions
        if source_partition.name not in results
    ):
        if _is_irreplaceable(job):
            results[source_partition.name] = _stop(job)
        elif job.plan.one_to_one:
            results |= mirror(job, [source_partition])
        else:
            results |= repartition(job, Change(source_partition.id, refresh=[source_partition]))
    return results


def patches_folder(job: TableJob) -> str:
    return folder("changes", *job.plan.name, "rows")


def tidy(job: TableJob, began: str) -> None:
    """Once every partition is up to date. Also removes what killed runs left."""
    bucket, prefix = job.migration.bucket, patches_folder(job)
    job.migration.source.change_log().forget(job.plan)
    bucket.delete(file.key for file in bucket.files(prefix) if file.key < prefix + began)


def _is_irreplaceable(job: TableJob) -> bool:
    return bool(job.plan.source.skipped_changes) and job.plan.mode is not Mode.OVERWRITE


def _stop(job: TableJob) -> MigrationError:
    return MigrationError(
        "The binlog cannot carry this partition on: its columns or settings changed, the log has "
        "a gap or an event that cannot be replayed, or the target was altered. A reload would "
        f"apply what the table skips ({', '.join(job.plan.source.skipped_changes)}), so nothing "
        "was changed. To accept that, run once with `mode: overwrite`; to keep the rows, first "
        "copy them to another table."
    )


def _start(job: TableJob, source_partition: SourcePartition, *, has_rows: bool) -> _Start | None:
    """None if the changed keys do not account for all that the partition lacks."""
    plan, key = job.plan, source_partition.id
    is_copy = not plan.source.skipped_changes
    if not source_partition.partition.position:
        return None
    if is_copy and (
        not has_rows or job.must_export(source_partition) or job.is_suspect(source_partition)
    ):
        return None
    commit, position = job.commits.read(key), ""
    if commit:
        position = plan.position_in(commit.position) or ""
        if not position or not job.is_same_source(commit.origins):
            return None
    elif is_copy:
        return None
    keys = job.migration.source.change_log().pending(plan, key, position)
    if keys is None or (is_copy and keys > MOST_KEYS):
        return None
    return _Start(position, keys, commit)


def _carrying(draft: CommitRecord, old: CommitRecord | None) -> CommitRecord:
    """A patch replaces no part, so those that swaps have replaced stay on record."""
    kept = {n: share.replaced for n, share in old.shard_checksums.items()} if old else {}
    return replace(
        draft,
        shard_checksums={
            n: replace(s, replaced=kept.get(n)) for n, s in draft.shard_checksums.items()
        },
    )


class _Patching:
    def __init__(
        self,
        job: TableJob,
        source_partitions: Sequence[SourcePartition],
        lock: PartitionLock,
        prefix: str,
    ) -> None:
        self._job, self._plan, self._partition_lock, self._prefix = job, job.plan, lock, prefix
        self._change_applier, self._started = (
            job.migration.target.change_applier(),
            time.monotonic(),
        )
        self._source_partitions = {
            source_partition.id: source_partition for source_partition in source_partitions
        }
        self._shard_partitions = job.live.shard_partitions(self._source_partitions)
        self._live = group_by_partition(self._shard_partitions)

    def run(self) -> Results:
        """Leaves out the partitions that must be loaded whole."""
        job, starts, before = (
            self._job,
            dict[str, _Start](),
            dict[str, dict[ShardPartition, Sums]](),
        )
        for key, source_partition in self._source_partitions.items():
            start = _start(job, source_partition, has_rows=bool(self._live[key]))
            if start and (held := self._held(key, start.commit)) is not None:
                starts[key], before[key] = start, held
        manifests, loaded, comparisons, superseded = self._load(starts)
        drafts, patches = [], {}
        deleted = (
            self._change_applier.deleted_rows(self._plan, self._partition_lock.scratch)
            if superseded
            else {}
        )
        for key in starts:
            gone = {
                shard_partition: sums
                for shard_partition, sums in superseded.items()
                if shard_partition.partition == key
            }
            drafts.append(
                _carrying(
                    self._draft(manifests[key], before[key], loaded, gone), starts[key].commit
                )
            )
            partition, now = self._source_partitions[key].partition, int(time.time())
            patches[key] = Patch(
                superseded_rows=sum(sums.written.rows for sums in gone.values()),
                live_rows=drafts[-1].checksum.rows,
                lag_seconds=max(0, now - min(partition.written_at, default=now))
                if starts[key].keys
                else 0,
                deleted_rows=deleted.get(key, 0),
            )
        earlier = {key: start.commit for key, start in starts.items() if start.commit}
        published = publishing.publish(
            job, self._partition_lock, drafts, self._shard_partitions, earlier, adding=True
        )
        live = group_by_partition(published.shard_partitions)
        return {
            source_partition.name: published.refused.get(key)
            or Imported(
                self._plan,
                source_partition.partition,
                source_partition.version,
                target_version(self._plan, live[key]),
                comparisons[key],
                time.monotonic() - self._started,
                manifests[key],
                patch=patches[key],
            )
            for key, source_partition in self._source_partitions.items()
            if key in starts
        }

    def _held(self, key: str, commit: CommitRecord | None) -> dict[ShardPartition, Sums] | None:
        """What the partition holds. None unless this migration wrote just that."""
        job, shard_checksums = self._job, commit.shard_checksums if commit else {}
        if (
            commit
            and commit.describes(self._live[key])
            and not job.is_suspect(self._source_partitions[key])
        ):
            held = {
                ShardPartition(key, n): Sums(share.checksum) for n, share in shard_checksums.items()
            }
            exported = Sums(exported=commit.lineages[0].checksum)
            return held | {
                ShardPartition(key, 0): held.get(ShardPartition(key, 0), Sums()) + exported
            }
        # A run may have died between its patch and its receipt, on any shard.
        found = self._change_applier.sums(self._plan, [key])
        intended = [r for r in Ownership(job).intended if r.partition == key]
        for shard in {*shard_checksums, *(shard_partition.shard for shard_partition in found)}:
            known = [
                own.get(shard) for own in (shard_checksums, *(r.shard_checksums for r in intended))
            ]
            if found.get(ShardPartition(key, shard), Sums()).written not in (
                share.checksum if share else EMPTY for share in known
            ):
                return None
        return found

    def _load(
        self, starts: Mapping[str, _Start]
    ) -> tuple[
        dict[str, Manifest],
        dict[ShardPartition, Checksum],
        dict[str, Comparison],
        dict[ShardPartition, Sums],
    ]:
        job, plan, scratch = self._job, self._plan, self._partition_lock.scratch
        nothing = Snapshot(route=plan.row_route, stored=EMPTY, final=EMPTY)
        manifests = {key: self._manifest(key, nothing) for key in starts}
        comparisons = dict.fromkeys(starts, Comparison(EMPTY, EMPTY))
        if not (positions := {key: start.position for key, start in starts.items() if start.keys}):
            return manifests, {}, comparisons, {}
        keys, snapshots = job.migration.source.change_log().export(plan, positions, self._prefix)
        manifests |= {key: self._manifest(key, snapshot) for key, snapshot in snapshots.items()}
        loaded = Loaded(job, plan, scratch, [manifests[key] for key in positions])
        if {
            shard_partition.partition for shard_partition in loaded.shard_partitions
        } - positions.keys():
            raise BadExportError("Some rows belong to another partition.")
        comparisons |= {key: loaded.check_partition(manifests[key]) for key in positions}
        superseded = self._change_applier.supersede(plan, scratch, positions, keys)
        return manifests, loaded.shard_partitions, comparisons, superseded

    def _manifest(self, key: str, snapshot: Snapshot) -> Manifest:
        job, prefix = self._job, self._prefix + folder(key)
        files = tuple(job.migration.bucket.files(prefix)) if snapshot.checksum.rows else ()
        seconds = time.monotonic() - self._started
        export = replace(
            manifest_of(self._source_partitions[key], snapshot, new_attempt(), files),
            seconds=seconds,
        )
        return shape(job, self._plan, self._partition_lock, export)

    def _draft(
        self,
        manifest: Manifest,
        before: Mapping[ShardPartition, Sums],
        loaded: Mapping[ShardPartition, Checksum],
        gone: Mapping[ShardPartition, Sums],
    ) -> CommitRecord:
        key = manifest.partition
        shard_checksums = {
            shard_partition: before.get(shard_partition, Sums()).written
            - gone.get(shard_partition, Sums()).written
            + loaded.get(shard_partition, EMPTY)
            for shard_partition in {*before, *loaded}
        }
        kept = sum(before.values(), Sums()).exported - sum(gone.values(), Sums()).exported
        lineage = lineage_of(self._plan, manifest, {key})
        written = sum(
            (
                own
                for shard_partition, own in shard_checksums.items()
                if shard_partition.partition == key
            ),
            EMPTY,
        )
        # No export holds the partition as it is now.
        lineage = replace(
            lineage,
            attempt="",
            checksum=kept + lineage.checksum,
            transformed=lineage.transformed and written,
        )
        return publishing.draft_commit(self._job, key, [lineage], shard_checksums)
