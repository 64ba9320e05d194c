"""Builds target partitions out of several exports, each checked in a scratch table of its own."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, replace

from migration_assets.model.accounts import NOWHERE
from migration_assets.model.errors import (
    BadExportError,
    CancelledError,
    MigrationError,
    TransientError,
)
from migration_assets.model.fingerprint import EMPTY, Fingerprint, by_partition
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import Slot
from migration_assets.model.receipt import Feed
from migration_assets.model.shaping import SetAside
from migration_assets.targets.base import Claim, Scratch
from migration_assets.transfer.job import Feeder, FeedName, TableJob, feed_of
from migration_assets.transfer.moving.checking import CollapseError, Loaded
from migration_assets.transfer.moving.exporting import export_one
from migration_assets.transfer.moving.shaping import conflict_errors, settle_conflicts, shape


@dataclass(frozen=True)
class Piece:
    feed: Feed
    manifest: Manifest
    comparison: Comparison
    slots: dict[Slot, Fingerprint]
    # Whether its rows may differ from those that the receipts name.
    is_new: bool


class Assembly:
    def __init__(self, job: TableJob, claim: Claim) -> None:
        self._job, self._claim = job, claim
        self._lock = threading.Lock()
        self.pieces: dict[FeedName, Piece] = {}
        self.failures: dict[FeedName, MigrationError] = {}
        # By target partition, once `staged` has settled the conflicts.
        self.displaced: dict[str, SetAside] = {}

    def add(self, name: FeedName, published: Feed | None) -> None:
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
                self._claim.scratch.absorb(loaded[0])
                self.pieces[name] = loaded[1]

    def staged(
        self, ids: Collection[str]
    ) -> tuple[dict[Slot, Fingerprint], dict[str, MigrationError]]:
        """The fingerprints of the whole, and the partitions whose pieces would merge rows away."""
        plan, summed = self._job.plan, dict[Slot, Fingerprint]()
        for piece in self.pieces.values():
            for slot, fingerprint in piece.slots.items():
                summed[slot] = summed.get(slot, EMPTY) + fingerprint
        self.displaced = settle_conflicts(self._job, self._claim, self._claim.scratch, ids)
        whole = self._claim.scratch.fingerprints(plan.written, settled=True)
        expected, found = by_partition(summed), by_partition(whole)
        expected |= {k: expected[k] - rows.fingerprint for k, rows in self.displaced.items()}
        may_combine = all(feeder.rows_may_combine for feeder in self._job.state.plans)
        comparisons = {
            key: Comparison(expected.get(key, EMPTY), found.get(key, EMPTY)) for key in ids
        }
        return whole, {
            key: CollapseError(plan, comparison)
            for key, comparison in comparisons.items()
            if not comparison.equal and not may_combine
        } | conflict_errors(self._job, self.displaced)

    def _load_best(self, name: FeedName, published: Feed | None) -> tuple[Scratch, Piece] | None:
        job, feeder = self._job, self._job.feeder(name)
        if published and (stored := job.exports(name[0]).intact(name[1], published.attempt)):
            has_no_other = not feeder or published.restored
            try:
                if has_no_other or (set(stored.fields), stored.fingerprint) == (
                    set(job.plan_for(published).fields),
                    published.fingerprint,
                ):
                    return self._load(stored, feeder, published)
            except BadExportError:
                if has_no_other:
                    raise
        if not feeder:
            raise MigrationError(
                f"Partition {name[1]} of {name[0]} has left the source and its export is gone, so "
                "the target partitions that it feeds cannot be rebuilt. `prune` lets it go."
            )
        return self._load_fresh(feeder)

    def _load_fresh(self, feeder: Feeder) -> tuple[Scratch, Piece] | None:
        try:
            manifest = export_one(self._job, feeder)
            return self._load(manifest, feeder, None) if manifest else None
        except BadExportError:
            if feeder.name in self._job.distrusted:
                raise
        self._job.distrusted.add(feeder.name)
        return self._load_fresh(feeder)

    def _load(
        self, manifest: Manifest, feeder: Feeder | None, published: Feed | None
    ) -> tuple[Scratch, Piece]:
        job = self._job
        plan = feeder.plan if feeder else job.plan_for(published) if published else job.plan
        manifest = shape(job, plan, self._claim, manifest)
        scratch = self._claim.another_scratch()
        loaded = Loaded(self._job, plan, scratch, [manifest])
        comparison = loaded.check_whole(manifest)
        targets = {slot.partition for slot in scratch.slots()}
        slots = loaded.unmerged if plan.unique_key else loaded.slots
        if set(manifest.fields) != set(plan.written):
            slots = scratch.fingerprints(plan.written, settled=not plan.unique_key)
        feed = feed_of(plan, manifest, targets)
        if (feed.rejected or plan.row_key) and not targets:
            feed = replace(feed, targets=(manifest.partition if job.state.aligned else NOWHERE,))
        if published:
            kept = ("partition_by", "source_version", "restored")
            feed = replace(feed, **{name: getattr(published, name) for name in kept})
        is_new = not published or (feed.shaping, feed.shaped) != (
            published.shaping,
            published.shaped,
        )
        return scratch, Piece(feed, manifest, comparison, slots, is_new)
