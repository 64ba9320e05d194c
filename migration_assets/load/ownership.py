"""Tells rows that this migration wrote from rows that others inserted."""

from collections.abc import Mapping
from functools import cached_property

from migration_assets.load.job import TableJob
from migration_assets.model.checksum import EMPTY, Checksum, total
from migration_assets.model.commit_record import CommitRecord, ShardChecksum
from migration_assets.model.errors import MigrationError
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import PartitionState, ShardPartition
from migration_assets.model.plan import Mode


def compare_with_commit(
    commit: CommitRecord | None, found: Mapping[ShardPartition, Checksum], shard: int | None = None
) -> Comparison:
    """Compares a partition's live checksums with its commit record, in total or on one shard.

    `found` may cover other partitions too. Without a record, all of it is unexpected.
    """
    recorded = commit.shard_checksums if commit else {}
    expected = total(own.checksum for n, own in recorded.items() if shard in (None, n))
    live = (
        checksum
        for (partition, n), checksum in found.items()
        if shard in (None, n) and (not commit or partition == commit.partition)
    )
    return Comparison(expected, total(live))


def equals_commit(commit: CommitRecord, found: Mapping[ShardPartition, Checksum]) -> bool:
    """Returns whether every shard holds just the rows that the commit record gives it."""
    shards = {*commit.shard_checksums, *(place.shard for place in found)}
    return all(compare_with_commit(commit, found, shard).equal for shard in shards)


class ForeignRowsError(MigrationError):
    def __init__(self, job: TableJob, partition: str) -> None:
        super().__init__(
            f"Partition {partition} of {job.plan.target.name} holds rows that this migration did "
            "not write, so it was left as it is. Move them away, or set `mode: overwrite` to "
            "replace them, or `mode: append` to load beside them."
        )


class Ownership:
    """Make a new one under each claim."""

    def __init__(self, job: TableJob) -> None:
        self._job = job

    @cached_property
    def intended(self) -> list[CommitRecord]:
        """Swaps that a dead run announced, and may have made."""
        commits = (r for intent in self._job.commits.intents().values() for r in intent.commits)
        return [commit for commit in commits if self._job.is_same_source(commit.origins)]

    def ours(self, commit: CommitRecord | None) -> CommitRecord | None:
        return commit if commit and self._job.is_same_source(commit.origins) else None

    def may_replace(
        self, shard_partitions: Mapping[ShardPartition, PartitionState], commit: CommitRecord | None
    ) -> bool:
        """For the live slots of one partition."""
        if self._job.plan.mode is Mode.OVERWRITE:
            return True
        commit = self.ours(commit)
        return all(
            _has_no_later_insert(
                state, commit.shard_checksums.get(shard_partition.shard) if commit else None
            )
            or self._has_our_values(shard_partition, commit)
            for shard_partition, state in shard_partitions.items()
        )

    def _has_our_values(
        self, shard_partition: ShardPartition, published: CommitRecord | None
    ) -> bool:
        intended = [
            commit for commit in self.intended if commit.partition == shard_partition.partition
        ]
        columns = {column.name for column in self._job.plan.target.stored_columns}
        old = published.shard_checksums.get(shard_partition.shard) if published else None
        for commit in [published, *intended] if published else intended:
            share = commit.shard_checksums.get(shard_partition.shard)
            if share and columns.issuperset(field.name for field in commit.fields):
                found = self._job.live.checksums(commit.fields, [shard_partition.partition]).get(
                    shard_partition, EMPTY
                )
                # A server that died inside a swap can come back with both sets of rows.
                is_doubled = (
                    old and commit is not published and found == share.checksum + old.checksum
                )
                if found == share.checksum or is_doubled:
                    return True
        return False


def _has_no_later_insert(state: PartitionState, share: ShardChecksum | None) -> bool:
    """Edits leave the insert numbers alone. The lower bound catches numbers that began anew."""
    if not share or not share.blocks or not state.blocks:
        return False
    lowest, replaced_rows = share.replaced or (share.blocks[0], 0)
    has_come_back = lowest <= state.blocks[0] < share.blocks[0]
    if has_come_back:
        return state.blocks[1] == share.blocks[1] and state.rows <= share.rows + replaced_rows
    is_within = share.blocks[0] <= state.blocks[0] and state.blocks[1] <= share.blocks[1]
    return is_within and state.rows <= share.rows
