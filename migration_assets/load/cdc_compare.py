"""Compares a table under `sync: rows` (CDC), which may be changing meanwhile."""

from dataclasses import dataclass
from typing import Literal

from migration_assets.load.ownership import compare_with_commit
from migration_assets.model.cdc import ChangedKeys, Sums
from migration_assets.model.checksum import Checksum
from migration_assets.model.commit_record import CommitRecord
from migration_assets.model.errors import BadExportError
from migration_assets.model.outcome import Comparison, Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan
from migration_assets.sources.base import ChangeLog
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.commit_records import CommitRecords
from migration_assets.staging.keys import folder, new_attempt
from migration_assets.targets.capabilities import ChangeApplier

# A batch that lands during a comparison spoils it.
_MOST_TRIES = 6


@dataclass(frozen=True)
class RowComparer:
    """The comparisons of one such table that allow for changes in flight."""

    plan: TablePlan
    log: ChangeLog
    change_applier: ChangeApplier
    bucket: Bucket

    def with_commit(self, partition: Partition) -> Verified:
        """Compares the target with its commit record, for a table that skips some changes."""
        for _ in range(_MOST_TRIES):
            commit = self._commit(partition)
            found = self.change_applier.sums(self.plan, [partition.id])
            comparison = compare_with_commit(commit, {at: found[at].written for at in found})
            if comparison.equal or self._is_still(partition, commit):
                break
        if not comparison.equal:
            return Verified(self.plan, partition, comparison, "copy is wrong")
        if not commit:
            return Verified(self.plan, partition, comparison, "not loaded")
        position = self.plan.position_in(commit.position)
        pending = position and self.log.pending(self.plan, partition.id, position)
        if pending is None:
            return Verified(self.plan, partition, comparison, "source moved on")
        return Verified(self.plan, partition, comparison, "in flight" if pending else "equal")

    def apart_from_changes(self, verified: Verified) -> Verified:
        """Compares again after a difference, without the rows whose changes are in flight."""
        partition = verified.partition
        for _ in range(_MOST_TRIES if verified.verdict != "equal" else 0):
            commit = self._commit(partition)
            if not commit or not (position := self.plan.position_in(commit.position)):
                break
            comparison = self._compare(partition, commit, position)
            if comparison and comparison.equal:
                return _narrowed(verified, comparison)
            if self._is_still(partition, commit):
                return _narrowed(verified, comparison) if comparison else verified
        return verified

    def _compare(
        self, partition: Partition, commit: CommitRecord, position: str
    ) -> Comparison | None:
        def on_target(without: ChangedKeys) -> Checksum:
            return self._live(partition, without).exported

        if self.plan.transforms and self._live(partition).written != commit.checksum:
            return None
        prefix = folder("changes", *self.plan.name, "compared", new_attempt())
        try:
            return self.log.compare_unchanged(self.plan, partition.id, position, prefix, on_target)
        except BadExportError:
            return None
        finally:
            self.bucket.delete(file.key for file in self.bucket.files(prefix))

    def _live(self, partition: Partition, without: ChangedKeys | None = None) -> Sums:
        return sum(self.change_applier.sums(self.plan, [partition.id], without).values(), Sums())

    def _commit(self, partition: Partition) -> CommitRecord | None:
        return CommitRecords(self.bucket, self.plan.target).read(partition.id)

    def _is_still(self, partition: Partition, commit: CommitRecord | None) -> bool:
        is_publishing = CommitRecords(self.bucket, self.plan.target).intents()
        return not is_publishing and self._commit(partition) == commit


def _narrowed(first: Verified, unchanged: Comparison) -> Verified:
    """Gives the verdict on the rows that have no change on its way."""
    verdict: Literal["in flight", "copy is wrong"] = (
        "in flight" if unchanged.equal else "copy is wrong"
    )
    return Verified(first.plan, first.partition, unchanged, verdict, whole=first.comparison)
