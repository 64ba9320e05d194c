"""Numbers what is written to a table under `sync: rows`, with no clock.

Each look at the log gets a version above the last look's, which the staging area remembers. Under
its claim, a write is also raised above all that its partitions hold. So a row's later state wins
even if that record is lost or stale. Versions go up by two: a tombstone takes the number between.
"""

import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from migration_assets.migration import Migration
from migration_assets.model.plan import TablePlan
from migration_assets.staging.keys import folder
from migration_assets.targets.base import ChangeApplier, PartitionLock, PendingAppend, Scratch

_STEP = 2
_LOCKS: dict[str, threading.Lock] = {}


@dataclass(frozen=True, kw_only=True)
class _Newest:
    format: Literal[1] = 1
    version: int


class Versions:
    """For one look at one table."""

    def __init__(self, migration: Migration, plan: TablePlan) -> None:
        self._bucket, self._target, self._plan = migration.bucket, migration.target, plan
        # By name, so that it outlives a table that is made anew.
        self._key = f"{folder('receipts', str(plan.target.stored_in))}version.json"
        self._version = 0

    def stamping(self, lock: PartitionLock, ids: Collection[str] | None) -> PartitionLock:
        """The claim, with a version for all that its scratch tables load."""
        if not self._plan.source.syncs_rows:
            return lock
        change_applier = self._target.change_applier()
        held = change_applier.newest_version(self._plan, ids)
        with _LOCKS.setdefault(self._key, threading.Lock()):
            if self._version <= held:
                known = self._bucket.read(self._key, _Newest)
                newest = known.version if known else change_applier.newest_version(self._plan, None)
                version = max(newest, held) + _STEP
                self._bucket.write(self._key, _Newest(version=version))
                self._version = version
            return _VersioningLock(lock, change_applier, self._plan, self._version)


class _VersioningLock(PartitionLock):
    def __init__(
        self, lock: PartitionLock, change_applier: ChangeApplier, plan: TablePlan, version: int
    ) -> None:
        self._partition_lock, self._change_applier, self._plan, self._version = (
            lock,
            change_applier,
            plan,
            version,
        )
        self.scratch = self._stamped(lock.scratch)

    def another_scratch(self) -> Scratch:
        return self._stamped(self._partition_lock.another_scratch())

    def pending_appends(self) -> list[PendingAppend]:
        return self._partition_lock.pending_appends()

    def _stamped(self, scratch: Scratch) -> Scratch:
        self._change_applier.stamp(self._plan, scratch, self._version)
        return scratch
