"""Replaces target partitions that several source partitions go into.

Only the target partitions that a change touches are rebuilt. Their other feeders come from
the exports that the receipts name.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from migration_assets.load import publish as publishing
from migration_assets.load.check import CollapseError, Loaded
from migration_assets.load.export import export_one
from migration_assets.load.job import (
    Results,
    SourcePartition,
    SourcePartitionId,
    TableJob,
    lineage_of,
)
from migration_assets.load.losses import refuse_undoing_restore
from migration_assets.load.ownership import ForeignRowsError, Ownership
from migration_assets.load.transforms import conflict_errors, discard, settle_conflicts, shape
from migration_assets.model.checksum import EMPTY, Checksum, by_partition
from migration_assets.model.commit_record import (
    NOWHERE,
    CommitRecord,
    Lineage,
    is_current,
    lost_to_conflicts,
    rejected_rows_of,
)
from migration_assets.model.errors import (
    BadExportError,
    CancelledError,
    MigrationError,
    TransientError,
)
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Imported
from migration_assets.model.partition import ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.model.transforms import RejectedRows
from migration_assets.plan.survey import group_by_partition, target_version
from migration_assets.targets.base import PartitionLock, Scratch


@dataclass(frozen=True)
class Piece:
    lineage: Lineage
    manifest: Manifest
    comparison: Comparison
    shard_partitions: dict[ShardPartition, Checksum]
    # Whether its rows may differ from those that the receipts name.
    is_new: bool


class Assembly:
    def __init__(self, job: TableJob, lock: PartitionLock) -> None:
        self._job, self._partition_lock = job, lock
        self._lock = threading.Lock()
        self.pieces: dict[SourcePartitionId, Piece] = {}
        self.failures: dict[SourcePartitionId, MigrationError] = {}
        # By target partition, once `staged` has settled the conflicts.
        self.displaced: dict[str, RejectedRows] = {}

    def add(self, name: SourcePartitionId, published: Lineage | None) -> None:
        """Loads the export that `published` names if it can, and otherwise the source's rows."""
        try:
            loaded = self._job.migration.retrying(lambda: self._load_best(name, published))
        except (CancelledError, TransientError):
            raise
        except MigrationError as error:
            self.failures[name] = error
            return
        if loaded:
            with self._lock:
                self._partition_lock.scratch.absorb(loaded[0])
                self.pieces[name] = loaded[1]

    def staged(
        self, ids: Collection[str]
    ) -> tuple[dict[ShardPartition, Checksum], dict[str, MigrationError]]:
        """The fingerprints of the whole, and the partitions whose pieces would merge rows away."""
        plan, summed = self._job.plan, dict[ShardPartition, Checksum]()
        for piece in self.pieces.values():
            for shard_partition, checksum in piece.shard_partitions.items():
                summed[shard_partition] = summed.get(shard_partition, EMPTY) + checksum
        self.displaced = settle_conflicts(
            self._job, self._partition_lock, self._partition_lock.scratch, ids
        )
        whole = self._partition_lock.scratch.checksums(plan.written, final=True)
        expected, found = by_partition(summed), by_partition(whole)
        expected |= {k: expected[k] - rows.checksum for k, rows in self.displaced.items()}
        may_combine = all(
            source_partition.rows_may_combine for source_partition in self._job.state.plans
        )
        comparisons = {
            key: Comparison(expected.get(key, EMPTY), found.get(key, EMPTY)) for key in ids
        }
        return whole, {
            key: CollapseError(plan, comparison)
            for key, comparison in comparisons.items()
            if not comparison.equal and not may_combine
        } | conflict_errors(self._job, self.displaced)

    def _load_best(
        self, name: SourcePartitionId, published: Lineage | None
    ) -> tuple[Scratch, Piece] | None:
        job, source_partition = self._job, self._job.source_partition(name)
        if published and (stored := job.exports(name[0]).intact(name[1], published.attempt)):
            has_no_other = not source_partition or published.restored
            try:
                if has_no_other or (set(stored.fields), stored.checksum) == (
                    set(job.plan_for(published).fields),
                    published.checksum,
                ):
                    return self._load(stored, source_partition, published)
            except BadExportError:
                if has_no_other:
                    raise
        if not source_partition:
            raise MigrationError(
                f"Partition {name[1]} of {name[0]} has left the source and its export is gone, so "
                "the target partitions that it feeds cannot be rebuilt. `prune` lets it go."
            )
        return self._load_fresh(source_partition)

    def _load_fresh(self, source_partition: SourcePartition) -> tuple[Scratch, Piece] | None:
        try:
            manifest = export_one(self._job, source_partition)
            return self._load(manifest, source_partition, None) if manifest else None
        except BadExportError:
            if source_partition.name in self._job.distrusted:
                raise
        self._job.distrusted.add(source_partition.name)
        return self._load_fresh(source_partition)

    def _load(
        self,
        manifest: Manifest,
        source_partition: SourcePartition | None,
        published: Lineage | None,
    ) -> tuple[Scratch, Piece]:
        job = self._job
        plan = (
            source_partition.plan
            if source_partition
            else job.plan_for(published)
            if published
            else job.plan
        )
        manifest = shape(job, plan, self._partition_lock, manifest)
        scratch = self._partition_lock.another_scratch()
        loaded = Loaded(self._job, plan, scratch, [manifest])
        comparison = loaded.check_whole(manifest)
        targets = {shard_partition.partition for shard_partition in scratch.shard_partitions()}
        shard_partitions = loaded.unmerged if plan.unique_key else loaded.shard_partitions
        if set(manifest.fields) != set(plan.written):
            shard_partitions = scratch.checksums(plan.written, final=not plan.unique_key)
        lineage = lineage_of(plan, manifest, targets)
        if (lineage.rejected or plan.row_key) and not targets:
            lineage = replace(
                lineage, targets=(manifest.partition if job.state.aligned else NOWHERE,)
            )
        if published:
            kept = ("partition_by", "source_version", "restored")
            lineage = replace(lineage, **{name: getattr(published, name) for name in kept})
        is_new = not published or (lineage.transforms, lineage.transformed) != (
            published.transforms,
            published.transformed,
        )
        return scratch, Piece(lineage, manifest, comparison, shard_partitions, is_new)


@dataclass(frozen=True)
class Change:
    # The one target partition concerned; None where source and target ids differ.
    partition: str | None
    refresh: list[SourcePartition] = field(default_factory=list)
    restore: list[Lineage] = field(default_factory=list)
    remove: set[SourcePartitionId] = field(default_factory=set)


def repartition(job: TableJob, change: Change) -> Results:
    with job.lock(None if change.partition is None else [change.partition]) as lock:
        return _Rebuild(job, change, lock).run()


class _Rebuild:
    def __init__(self, job: TableJob, change: Change, lock: PartitionLock) -> None:
        self._job, self._change, self._partition_lock, self._started = (
            job,
            change,
            lock,
            time.monotonic(),
        )
        self._ids = None if change.partition is None else [change.partition]
        self._ownership, self._assembly = Ownership(job), Assembly(job, lock)
        self._shard_partitions = job.live.shard_partitions(self._ids)
        self._live = group_by_partition(self._shard_partitions)
        commits = job.commits.read_for(change.partition)
        self._commits = {key: r for key, r in commits.items() if self._ownership.ours(r)}
        self._lineages = {
            key: self._current_lineages(commit) for key, commit in self._commits.items()
        }
        self._published = {
            name: lineage
            for lineages in self._lineages.values()
            for name, lineage in lineages.items()
        }
        self._fed: dict[SourcePartitionId, set[str]] = defaultdict(set)
        for commit in (*self._commits.values(), *self._ownership.intended):
            for lineage in commit.lineages if change.partition in (None, commit.partition) else ():
                self._fed[lineage.name].add(commit.partition)
        self._intact: dict[str, bool] = {}
        self._written: dict[str, CommitRecord] = {}
        self._blocked: dict[str, MigrationError] = {}

    def run(self) -> Results:
        change, assembly = self._change, self._assembly
        unchanged = self._unchanged()
        due: dict[SourcePartitionId, Lineage | None] = {
            f.name: None for f in change.refresh if f.name not in unchanged
        }
        due |= {lineage.name: lineage for lineage in change.restore}
        changing = {*due, *change.remove}
        affected = {key for key in self._commits if not self._is_intact(key, by_value=False)}
        tried: set[SourcePartitionId] = set(change.remove)
        while True:
            self._load(due)
            tried |= due.keys()
            changing |= {name for name, piece in assembly.pieces.items() if piece.is_new}
            affected |= {key for name in changing for key in self._targets(name)}
            others = {name for key in affected for name in self._lineages.get(key, ())} - tried
            if not (due := {name: self._published[name] for name in others}):
                break
        # A feeder that vanished as it was exported keeps the rows that it had.
        self._load(
            {
                n: self._published[n]
                for n in tried - change.remove - assembly.pieces.keys() - assembly.failures.keys()
                if n in self._published
            }
        )
        self._block(affected)
        self._publish(affected)
        self._note_new_versions(unchanged, affected)
        return self._results(unchanged)

    def _current_lineages(self, commit: CommitRecord) -> dict[SourcePartitionId, Lineage]:
        keys = {plan.name: plan.source.partition_by for plan in self._job.state.plans}
        lineages = {}
        for lineage in commit.lineages:
            if keys.get(
                lineage.table, lineage.partition_by
            ) == lineage.partition_by or self._job.source_partition(lineage.name):
                lineages[lineage.name] = lineage
            elif (
                self._job.plan.mode is not Mode.OVERWRITE
                and lineage.name not in self._change.remove
            ):
                raise MigrationError(
                    f"The partition key of {lineage.table} has changed, so its old rows would "
                    "be kept "
                    "beside the new. Drop the target table, or set `mode: overwrite`."
                )
        return lineages

    def _is_intact(self, key: str, *, by_value: bool) -> bool:
        """Whether the live partition still holds what its receipt says."""
        commit = self._commits[key]
        if not by_value and key not in self._intact and commit.describes(self._live[key]):
            return True
        if key not in self._intact:
            self._intact[key] = set(commit.fields) == set(self._job.plan.written) and _shares(
                self._job.live.checksums(commit.fields, [key]), key
            ) == {n: s.checksum for n, s in commit.shard_checksums.items() if s.checksum != EMPTY}
        return self._intact[key]

    def _unchanged(self) -> dict[SourcePartitionId, Lineage]:
        """Feeders whose rows are, value for value, in all their target partitions already."""
        found = {}
        for source_partition in self._change.refresh:
            lineage = self._published.get(source_partition.name)
            if (
                not lineage
                or self._job.must_export(source_partition)
                or not is_current(source_partition.plan, lineage)
                or set(lineage.targets) != self._fed[source_partition.name]
            ):
                continue
            if any(
                self._lineages.get(key, {}).get(source_partition.name) != lineage
                for key in lineage.targets
            ):
                continue
            now = self._job.checksum_source(source_partition.plan, [source_partition.id])
            if now.get(source_partition.id, EMPTY) == lineage.checksum and all(
                self._is_intact(key, by_value=True) for key in lineage.targets
            ):
                found[source_partition.name] = replace(
                    lineage, source_version=source_partition.version, restored=False
                )
        self._published |= found
        return found

    def _load(self, due: Mapping[SourcePartitionId, Lineage | None]) -> None:
        settings = self._job.migration.settings
        with ThreadPoolExecutor(
            settings.source.limits.concurrency + settings.target.limits.concurrency
        ) as pool:
            try:
                list(pool.map(self._assembly.add, due, due.values()))
            finally:
                pool.shutdown(cancel_futures=True)
        for name, piece in self._assembly.pieces.items():
            if name in due and piece.is_new:
                try:
                    refuse_undoing_restore(self._job, self._published.get(name), piece.lineage)
                except TransientError:
                    raise
                except MigrationError as error:
                    self._assembly.failures[name] = error

    def _targets(self, name: SourcePartitionId) -> set[str]:
        piece = self._assembly.pieces.get(name)
        return self._fed[name] | set(piece.lineage.targets if piece else ())

    def _block(self, affected: set[str]) -> None:
        for name, error in self._assembly.failures.items():
            waiting = MigrationError(
                f"It shares a target partition with {name[1]} of {name[0]}, which failed. {error}"
            )
            self._blocked |= dict.fromkeys(self._would_feed(name, affected) & affected, waiting)
        for key in affected - self._blocked.keys():
            if not self._ownership.may_replace(self._live[key], self._commits.get(key)):
                self._blocked[key] = ForeignRowsError(self._job, key)

    def _would_feed(self, name: SourcePartitionId, affected: set[str]) -> set[str]:
        manifest = self._job.exported.get(name)
        # Computed columns may send the rows anywhere.
        is_as_exported = not any(plan.transforms_key for plan in self._job.state.plans)
        if self._ids is None and manifest and is_as_exported:
            try:
                return self._targets(name) | self._job.live.partitions_for(manifest)
            except TransientError:
                raise
            except MigrationError:
                return affected
        is_refreshed = any(
            source_partition.name == name for source_partition in self._change.refresh
        )
        return affected if is_refreshed else self._targets(name)

    def _publish(self, affected: set[str]) -> None:
        job, pieces = self._job, self._assembly.pieces
        if not affected:
            return
        staged, collapsing = self._assembly.staged(affected)
        lineages = defaultdict(list)
        for piece in pieces.values():
            for key in piece.lineage.targets:
                lineages[key].append(piece.lineage)
        drafts = {
            key: replace(
                publishing.draft_commit(job, key, lineages[key], staged),
                displaced=self._assembly.displaced.get(key),
            )
            for key in sorted(affected)
        }
        # Rows that equal ours are safe to call ours, whoever put them there.
        equal = self._equal_already(
            staged,
            [
                k
                for k in affected
                if k not in self._blocked or isinstance(self._blocked[k], ForeignRowsError)
            ],
        )
        if any(map(job.must_reload, self._change.refresh)):
            equal &= self._blocked.keys()
        self._blocked = {k: e for k, e in self._blocked.items() if k not in equal} | collapsing
        ready = [key for key in drafts if key not in self._blocked]
        publishing.record(
            job, [drafts[key] for key in ready if key in equal], self._shard_partitions
        )
        self._blocked |= publishing.publish(
            job,
            self._partition_lock,
            [drafts[k] for k in ready if k not in equal],
            self._shard_partitions,
            self._commits,
            refreshed=[piece.lineage for piece in pieces.values() if piece.is_new],
        ).refused
        ready = [key for key in ready if key not in self._blocked]
        self._written = {key: drafts[key] for key in ready}
        outdated = [self._commits[key] for key in ready if key in self._commits]
        discard(
            job,
            (r.displaced for r in (*outdated, *(d for k, d in drafts.items() if k not in ready))),
        )
        for key in ready:
            if not lineages[key]:
                job.commits.remove(key)

    def _equal_already(
        self, staged: dict[ShardPartition, Checksum], keys: Iterable[str]
    ) -> set[str]:
        job, instant = self._job, self._job.instant()
        has_more = any(plan.target_may_hold_more for plan in job.state.plans)
        keys = [
            key
            for key in keys
            if (self._live[key] or (instant and key in self._commits))
            and not (has_more and key in self._blocked)
        ]
        if not keys:
            return set()
        if instant:
            staged = self._partition_lock.scratch.checksums(
                job.plan.written, final=True, instant=instant
            )
        live = job.live.checksums(job.plan.written, keys, instant=instant)
        return {key for key in keys if _shares(live, key) == _shares(staged, key)}

    def _note_new_versions(
        self, unchanged: Mapping[SourcePartitionId, Lineage], affected: set[str]
    ) -> None:
        keys = {key for key, is_intact in self._intact.items() if is_intact} - affected
        for key in keys:
            lineages = tuple(
                unchanged.get(name, lineage) for name, lineage in self._lineages[key].items()
            )
            publishing.record(
                self._job, [replace(self._commits[key], lineages=lineages)], self._live[key]
            )

    def _results(self, unchanged: Mapping[SourcePartitionId, Lineage]) -> Results:
        job, assembly = self._job, self._assembly
        version = target_version(job.plan, job.live.shard_partitions(self._ids))
        seconds = (time.monotonic() - self._started) / max(1, len(assembly.pieces))
        results: Results = {}
        commits = self._commits | self._written
        for name in {*unchanged, *assembly.pieces, *self._change.remove, *assembly.failures}:
            piece, source_partition = assembly.pieces.get(name), job.source_partition(name)
            obstacles = (self._blocked[key] for key in self._targets(name) if key in self._blocked)
            if error := assembly.failures.get(name) or next(obstacles, None):
                results[name] = error
            elif source_partition and (lineage := piece.lineage if piece else unchanged.get(name)):
                whole = piece.comparison if piece else Comparison(lineage.written, lineage.written)
                lost = lost_to_conflicts(lineage, commits)
                comparison = Comparison(whole.expected - lost, whole.found - lost)
                manifest = piece.manifest if piece and (piece.is_new or lineage.restored) else None
                results[name] = Imported(
                    source_partition.plan,
                    source_partition.partition,
                    lineage.source_version,
                    version,
                    comparison,
                    seconds,
                    manifest,
                    rejected_rows_of(lineage, commits),
                )
        named = [
            lineage
            for r in (*self._commits.values(), *self._ownership.intended)
            for lineage in r.lineages
        ]
        new = {name: job.exported[name] for name in results if name in job.exported}
        for name, manifest in new.items():
            is_done = isinstance(results[name], Imported)
            if is_done or name in assembly.failures:
                publishing.discard_superseded(job, [manifest], () if is_done else named)
        return results


def _shares(checksums: Mapping[ShardPartition, Checksum], key: str) -> dict[int, Checksum]:
    return {
        shard_partition.shard: found
        for shard_partition, found in checksums.items()
        if shard_partition.partition == key
    }
