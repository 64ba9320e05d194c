"""Replaces target partitions that each have one source partition."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from migration_assets.load import publish as publishing
from migration_assets.load.check import Loaded
from migration_assets.load.export import export, export_one
from migration_assets.load.job import Results, SourcePartition, TableJob, lineage_of
from migration_assets.load.losses import refuse_undoing_restore
from migration_assets.load.ownership import ForeignRowsError, Ownership
from migration_assets.load.repartition import Change, repartition
from migration_assets.model.checksum import EMPTY, Checksum, by_partition, total
from migration_assets.model.commit_record import CommitRecord, Lineage
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Imported
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.plan import Mode
from migration_assets.plan.survey import group_by_partition, target_version
from migration_assets.targets.base import PartitionLock

_FEWEST_ROWS = 10_000
# Each refresh exports the whole tail again, so a long one makes way for a new base.
_LONGEST_TAIL = 0.25


def extendable_export(
    job: TableJob,
    source_partition: SourcePartition,
    commit: CommitRecord | None,
    live: Mapping[ShardPartition, PartitionState],
) -> Manifest | None:
    """The export that the live partition still equals, if a tail can be built on it."""
    plan = source_partition.plan
    if not commit or commit.checksum.rows < _FEWEST_ROWS or not commit.describes(live):
        return None
    if plan.has_ttl or plan.source.engine.merges_rows or plan.target.engine.name != "MergeTree":
        return None
    if (
        job.must_reload(source_partition)
        or job.is_suspect(source_partition)
        or [lineage.name for lineage in commit.lineages] != [source_partition.name]
    ):
        return None
    if commit.lineages[0].source_version == source_partition.version:
        return None  # it differs in a way that no version shows
    manifest = job.exports(plan.name).intact(source_partition.id, commit.lineages[0].attempt)
    if not manifest or (manifest.config_hash, manifest.checksum) != (
        plan.config_hash,
        commit.checksum,
    ):
        return None
    base = manifest.base or manifest
    is_short = manifest.checksum.rows < (1 + _LONGEST_TAIL) * base.checksum.rows
    return manifest if base.watermark and is_short else None


def extend(
    job: TableJob, lock: PartitionLock, manifest: Manifest, previous: Manifest, commit: CommitRecord
) -> dict[ShardPartition, Checksum] | None:
    """Puts the whole partition in the claim's scratch table and returns its fingerprints.

    None if the tail does more than add rows, or the live partition has changed meanwhile.
    """
    base = previous.base or previous
    if not manifest.base or manifest.base.attempt != base.attempt:
        return None
    piece = lock.another_scratch()
    if previous.base and previous.rows_in_files and manifest.rows_in_files:
        piece.load_additions(manifest, previous)
    else:
        piece.load([manifest])
    added = piece.checksums(manifest.fields, final=True)
    is_own = {shard_partition.partition for shard_partition in added} <= {manifest.partition}
    if not is_own or commit.checksum + total(added.values()) != manifest.checksum:
        return None
    piece.link_live(job.live.shard_partitions([manifest.partition]))
    if not commit.describes(job.live.shard_partitions([manifest.partition])):
        return None
    lock.scratch.absorb(piece)
    before = {
        ShardPartition(manifest.partition, n): share.checksum
        for n, share in commit.shard_checksums.items()
    }
    return {
        shard_partition: before.get(shard_partition, EMPTY) + added.get(shard_partition, EMPTY)
        for shard_partition in {*before, *added}
    }


def mirror(job: TableJob, source_partitions: Sequence[SourcePartition]) -> Results:
    with job.lock([source_partition.id for source_partition in source_partitions]) as lock:
        results = _Batch(job, source_partitions, lock).run()
    for source_partition in source_partitions:
        if isinstance(results.get(source_partition.name), _SharedError):
            del results[source_partition.name]
            results |= repartition(job, Change(source_partition.id, refresh=[source_partition]))
    return results


class _SharedError(MigrationError):
    """The partition also keeps the rows of a listed table that has left the source."""


class _Batch:
    def __init__(
        self, job: TableJob, source_partitions: Sequence[SourcePartition], lock: PartitionLock
    ) -> None:
        self._partition_lock = lock
        self._job, self._plan, self._started = job, job.plan, time.monotonic()
        self._source_partitions = {
            source_partition.id: source_partition for source_partition in source_partitions
        }
        self._results: Results = {}
        self._ownership = Ownership(job)
        self._shard_partitions = job.live.shard_partitions(self._source_partitions)
        self._live = group_by_partition(self._shard_partitions)
        # An empty partition needs no receipt, unless its TTL is what emptied it.
        self._commits = {
            key: commit
            for key in self._source_partitions
            if (self._live[key] or self._plan.target.has_ttl) and (commit := job.commits.read(key))
        }

    def run(self) -> Results:
        for key in filter(self._is_shared, self._commits):
            self._fail(key, _SharedError(key))
        self._pass_equal()
        for key in self._open():
            if not self._may_replace(key):
                self._fail(key, ForeignRowsError(self._job, key))
        previous = {key: found for key in self._open() if (found := self._extendable(key))}
        manifests = self._export({key: found.base or found for key, found in previous.items()})
        try:
            self._publish(manifests, *self._load(manifests, previous))
        finally:
            self._discard(manifests)
        return self._results

    def _extendable(self, key: str) -> Manifest | None:
        commit = self._ownership.ours(self._commits.get(key))
        return extendable_export(self._job, self._source_partitions[key], commit, self._live[key])

    def _export(self, bases: dict[str, Manifest]) -> dict[str, Manifest]:
        manifests = {}
        for key, result in export(
            self._job, [self._source_partitions[k] for k in self._open()], bases
        ).items():
            if isinstance(result, MigrationError):
                self._fail(key, result)
            else:
                manifests[key] = result
        return manifests

    def _discard(self, manifests: dict[str, Manifest]) -> None:
        """After a failure too, or a partition that keeps failing would pile up exports."""
        done = [m for key, m in manifests.items() if isinstance(self._result(key), Imported)]
        publishing.discard_superseded(self._job, done)
        if failed := [manifest for manifest in manifests.values() if manifest not in done]:
            commits = (*self._commits.values(), *self._ownership.intended)
            publishing.discard_superseded(
                self._job, failed, (f for r in commits for f in r.lineages)
            )

    def _open(self) -> list[str]:
        return [key for key in self._source_partitions if self._result(key) is None]

    def _result(self, key: str) -> Imported | MigrationError | None:
        return self._results.get(self._source_partitions[key].name)

    def _fail(self, key: str, error: MigrationError) -> None:
        self._results[self._source_partitions[key].name] = error

    def _old_lineage(self, key: str) -> Lineage | None:
        commit = self._ownership.ours(self._commits.get(key))
        lineages = commit.lineages if commit else ()
        return next(
            (lineage for lineage in lineages if lineage.name == self._source_partitions[key].name),
            None,
        )

    def _is_shared(self, key: str) -> bool:
        settings = self._job.migration.settings
        others = {lineage.table for lineage in self._commits[key].lineages} - {self._plan.name}
        target = settings.target_of(self._plan.name)
        return bool(others) and all(
            settings.entry_for(t) and settings.target_of(t) == target for t in others
        )

    def _may_replace(self, key: str) -> bool:
        commit = self._commits.get(key)
        if commit and any(
            lineage.name != self._source_partitions[key].name for lineage in commit.lineages
        ):
            commit = None  # some of the rows came from a table that this file does not list
        return self._ownership.may_replace(self._live[key], commit)

    def _might_be_equal(self, key: str) -> bool:
        partition, plan = self._source_partitions[key].partition, self._plan
        if not self._live[key] and key not in self._commits:
            return False
        if self._job.must_reload(self._source_partitions[key]) and self._may_replace(key):
            return False
        old = self._old_lineage(key)
        if (
            partition.has_changed_for_sure
            and old
            and old.source_version != self._source_partitions[key].version
        ):
            return False
        if (
            plan.where
            or plan.has_ttl
            or plan.source.engine.merges_rows
            or plan.target.engine.merges_rows
        ):
            return True
        return not partition.has_exact_rows or partition.rows <= sum(
            s.rows for s in self._live[key].values()
        )

    def _pass_equal(self) -> None:
        """A new version need not mean new content: merges, no-op mutations and lost records."""
        job, instant = self._job, self._job.instant()
        candidates = [key for key in self._open() if self._might_be_equal(key)]
        if not candidates:
            return
        expected = job.checksum_source(self._plan, candidates, instant)
        shard_checksums = job.live.checksums(self._plan.fields, candidates, instant=instant)
        found = by_partition(shard_checksums)
        for key in candidates:
            comparison = Comparison(expected.get(key, EMPTY), found.get(key, EMPTY))
            if comparison.equal:
                if job.must_export(self._source_partitions[key]):
                    export_one(job, self._source_partitions[key])
                self._adopt(key, comparison.found, shard_checksums)
                self._succeed(key, comparison, self._live[key], None)

    def _adopt(
        self, key: str, checksum: Checksum, shard_checksums: dict[ShardPartition, Checksum]
    ) -> None:
        """Rows equal to the source's are as good as ours, unless the target may hold more."""
        plan, source_partition = self._plan, self._source_partitions[key]
        if plan.target_may_hold_more and plan.mode is Mode.MIRROR and not self._may_replace(key):
            return
        lineage = Lineage(
            table=plan.name,
            partition=key,
            partition_by=plan.source.partition_by,
            source_version=source_partition.version,
            checksum=checksum,
            targets=(key,),
        )
        intended = [
            f
            for r in self._ownership.intended
            for f in r.lineages
            if f.name == source_partition.name
        ]
        exported = self._job.exported.get(source_partition.name)
        known = [lineage_of(plan, exported, {key})] if exported else []
        known += [f for f in reversed(intended) if f.checksum == checksum]
        if old := next(iter(known), self._old_lineage(key)):
            lineage = replace(lineage, attempt=old.attempt, base=old.base)
        draft = publishing.draft_commit(self._job, key, [lineage], shard_checksums)
        publishing.record(self._job, [draft], self._live[key])
        if known:
            self._job.exports(plan.name).discard_before({key: lineage.attempt}, [lineage.base])

    def _load(
        self, manifests: dict[str, Manifest], previous: dict[str, Manifest]
    ) -> tuple[dict[ShardPartition, Checksum], dict[str, Comparison]]:
        """Fills the scratch table. Returns what it holds, and the comparisons that passed."""
        staged: dict[ShardPartition, Checksum] = {}
        comparisons: dict[str, Comparison] = {}
        for key in manifests.keys() & previous.keys():
            if shard_partitions := extend(
                self._job, self._partition_lock, manifests[key], previous[key], self._commits[key]
            ):
                staged |= shard_partitions
                comparisons[key] = Comparison(
                    manifests[key].checksum, total(shard_partitions.values())
                )
        whole = {key: manifest for key, manifest in manifests.items() if key not in comparisons}
        if not whole:
            return staged, comparisons
        scratch = (
            self._partition_lock.another_scratch() if comparisons else self._partition_lock.scratch
        )
        loaded = Loaded(self._job, self._plan, scratch, list(whole.values()))
        if (
            strays := {shard_partition.partition for shard_partition in loaded.shard_partitions}
            - whole.keys()
        ):
            if len(whole) == 1:  # a damaged or swapped file is the likelier cause
                loaded.check_whole(*whole.values())
            raise MigrationError(
                f"The target puts these rows in partition {min(strays)}, though its key reads like "
                "the source's. Give the table a `partition_by` that names its time zone."
            )
        for key, manifest in whole.items():
            try:
                comparisons[key] = loaded.check_partition(manifest)
            except MigrationError as error:
                self._fail(key, error)
        if scratch is not self._partition_lock.scratch:
            self._partition_lock.scratch.absorb(scratch)
        return staged | loaded.shard_partitions, comparisons

    def _publish(
        self,
        manifests: dict[str, Manifest],
        staged: dict[ShardPartition, Checksum],
        comparisons: dict[str, Comparison],
    ) -> None:
        job, drafts = self._job, list[CommitRecord]()
        for key in comparisons:
            lineage = lineage_of(self._plan, manifests[key], {key})
            try:
                refuse_undoing_restore(job, self._old_lineage(key), lineage)
            except TransientError:
                raise
            except MigrationError as error:
                self._fail(key, error)
            else:
                drafts.append(publishing.draft_commit(job, key, [lineage], staged))
        rewritten = [draft for draft in drafts if not self._is_published(draft)]
        publishing.record(
            job, [draft for draft in drafts if draft not in rewritten], self._shard_partitions
        )
        published = publishing.publish(
            job, self._partition_lock, rewritten, self._shard_partitions, self._commits
        )
        live = group_by_partition(published.shard_partitions)
        for draft in drafts:
            key = draft.partition
            if key in published.refused:
                self._fail(key, published.refused[key])
                continue
            self._succeed(
                key,
                comparisons[key],
                (live if draft in rewritten else self._live)[key],
                manifests[key],
            )

    def _is_published(self, draft: CommitRecord) -> bool:
        """Some partitions turn out to be unchanged only once they are loaded."""
        if self._job.must_reload(self._source_partitions[draft.partition]):
            return False
        old = self._commits.get(draft.partition)
        if not old or old.checksum != draft.checksum or not self._live[draft.partition]:
            return False
        found = self._job.live.checksums(self._plan.fields, [draft.partition])
        return {s.shard: f for s, f in found.items()} == {
            n: s.checksum for n, s in draft.shard_checksums.items()
        }

    def _succeed(
        self,
        key: str,
        comparison: Comparison,
        live: dict[ShardPartition, PartitionState],
        manifest: Manifest | None,
    ) -> None:
        source_partition = self._source_partitions[key]
        seconds = (time.monotonic() - self._started) / len(self._source_partitions)
        self._results[source_partition.name] = Imported(
            self._plan,
            source_partition.partition,
            source_partition.version,
            target_version(self._plan, live),
            comparison,
            seconds,
            manifest,
        )
