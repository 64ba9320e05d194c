"""Upgrades the records of tables that were loaded under the first MySQL row hash.

A checksum is replaced only if the target's rows or the staged files still give the old one. Any
other stays as it is, and so counts as a difference. Every step can be repeated, and none writes to
the target. docs/checksums.md describes the upgrade for users.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from migration_assets.clickhouse.digests import mysql_crc
from migration_assets.model.accounts import as_loaded
from migration_assets.model.errors import CancelledError, MigrationError, TransientError
from migration_assets.model.fingerprint import EMPTY, total
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Verified
from migration_assets.model.partition import Partition, Slot
from migration_assets.model.plan import TablePlan
from migration_assets.model.receipt import Delivery, Feed, Intent, Receipt
from migration_assets.model.table import Table, TableName
from migration_assets.staging.exports import Exports
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.job import Feeder
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.rehashing import Rehashed, Rehasher, old_plan
from migration_assets.transfer.moving.temporary_exports import temporary_exports
from migration_assets.transfer.planning.survey import Record, Survey, TargetState
from migration_assets.verify.rows import RowComparer

T = TypeVar("T")
R = TypeVar("R")

_log = logging.getLogger(__name__)


def upgrade_checksums(migration: Migration, found: Survey) -> None:
    """Upgrades each table that needs it. One whose upgrade fails becomes a problem.

    A command must call it before it relies on a checksum in a receipt or a manifest.
    """
    for state in [s for s in found.targets if s.plan.digest in mysql_crc.REPLACED]:
        try:
            migration.retrying(partial(_upgrade_table, migration, state))
        except (CancelledError, TransientError):
            raise
        except MigrationError as error:
            problem = MigrationError(f"Its checksums could not be upgraded. {error}")
            found.problems |= {plan.name: problem for plan in state.plans}
            found.targets.remove(state)


def upgrade_notes(
    state: TargetState, plan: TablePlan, records: Mapping[TableName, Mapping[str, Record]]
) -> list[str]:
    """Explains why partitions that have not changed count as stale after an upgrade."""
    if plan.digest not in mysql_crc.REPLACED:
        return []
    old, own = old_plan(plan), records.get(plan.name, {})
    is_waiting = any(
        own.get(partition.key, Record()).source_version == old.version_of(partition.version)
        for partition in state.partitions[plan.name].values()
    )
    note = (
        "It was last checked with an earlier release's checksum, so it counts as stale. `run` "
        "compares it again, and loads only what differs."
    )
    return [note] if is_waiting else []


def _upgrade_table(migration: Migration, state: TargetState) -> None:
    table = state.plan.target
    receipts = Receipts(migration.bucket, table)
    if table.uuid and (columns := receipts.written_columns()):
        if columns.format > 1:
            return
        _log.warning("Upgrading the checksums of %s, which reads its rows once.", table.name)
    # The plan has the table as it will be after any DDL.
    existing = migration.target.describe([table.name]).get(table.name) if table.uuid else table
    if not isinstance(existing, Table):
        raise TransientError(f"{table.name} changed on the target as it was read.")
    upgrade = _Upgrade(migration, state, existing)
    upgrade.kept_exports()
    if table.uuid:
        upgrade.records()
        if columns := receipts.written_columns():
            receipts.record_columns(replace(columns, format=2))


class _Upgrade:
    """Of one target table."""

    def __init__(self, migration: Migration, state: TargetState, table: Table) -> None:
        self._migration, self._state, self._bucket = migration, state, migration.bucket
        self._plan = replace(state.plan, target=table)
        self._receipts = Receipts(migration.bucket, table)
        self._rehasher = Rehasher(migration, self._plan)

    def kept_exports(self) -> None:
        for plan in self._state.plans:
            for kept in Exports(self._bucket, plan.name).kept():
                self._manifest(plan.name, kept.partition, kept.attempt)

    def records(self) -> None:
        published = list(self._receipts.read_for(None).values())
        # Each group holds all the receipts that its source partitions feed.
        groups = [[r] for r in published] if self._state.aligned else [published]
        self._each(self._published, groups)
        for key, intent in self._receipts.intents().items():
            drafts = (new for draft in intent.receipts for new in self._upgraded([draft]))
            self._rewrite(key, intent, Intent(receipts=tuple(drafts)))
        self._each(self._delivery, self._delivery_keys())
        if self._plan.row_key and not self._plan.source.skipped_changes:
            self._clear_positions_of_differences()

    def _each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        with ThreadPoolExecutor(self._migration.settings.target.limits.concurrency) as pool:
            return list(pool.map(function, items))

    def _rewrite(self, key: str, old: T, new: T) -> None:
        """Unless a run that finished the upgrade first has replaced the record."""
        if new != old and self._bucket.read(key, type(old)) == old:
            self._bucket.write(key, new)

    def _rewrite_receipt(self, old: Receipt, new: Receipt) -> None:
        if new != old and self._receipts.read(old.partition) == old:
            self._receipts.write(new)

    def _published(self, group: Sequence[Receipt]) -> None:
        for old, new in zip(group, self._upgraded(group), strict=True):
            self._rewrite_receipt(old, new)

    def _upgraded(self, group: Sequence[Receipt]) -> list[Receipt]:
        held = self._each(lambda r: self._rehasher.live(r.fields, [r.partition]), group)
        receipts = [*map(self._with_shaping_keys, map(self._with_shares, group, held))]
        if len(group) == 1 and self._is_single_feed(group[0]):
            on_target = sum(held[0].values(), Rehashed())
            if self._differs_from_export(group[0], on_target):
                return [*group]
            return [self._with_single_feed(receipts[0], on_target)]
        stored = list({feed for receipt in receipts for feed in receipt.feeds})
        feeds = dict(zip(stored, self._each(self._feed, stored), strict=True))
        written = total(r.fingerprint for r in receipts)
        displaced = total(r.displaced.fingerprint for r in receipts if r.displaced)
        is_vouched_for = any(
            receipt.fingerprint == total(share.new for share in live.values())
            for receipt, live in zip(receipts, held, strict=True)
        )
        if is_vouched_for and written + displaced != total(f.written for f in feeds.values()):
            # The old hash may have hidden that the target differs from the exports. With their
            # old checksums, the feeds are exported and compared again.
            return receipts
        return [replace(r, feeds=tuple(feeds[feed] for feed in r.feeds)) for r in receipts]

    def _with_shares(self, receipt: Receipt, live: dict[Slot, Rehashed]) -> Receipt:
        shares = {
            shard: replace(share, fingerprint=found.upgrade(share.fingerprint))
            for shard, share in receipt.shares.items()
            for found in [live.get(Slot(receipt.partition, shard), Rehashed())]
        }
        lost = receipt.displaced and self._rehasher.set_aside(receipt.displaced, receipt.fields)
        return replace(receipt, shares=shares, displaced=lost)

    def _with_shaping_keys(self, receipt: Receipt) -> Receipt:
        """Under `sync: rows`, the key of a table's transforms covers the SQL of its row hash."""
        keys = {old_plan(plan).shaping_key: plan.shaping_key for plan in self._state.plans}
        feeds = (replace(f, shaping=keys.get(f.shaping, f.shaping)) for f in receipt.feeds)
        return replace(receipt, feeds=tuple(feeds))

    def _is_single_feed(self, receipt: Receipt) -> bool:
        """Whether the partition's own checksum is all that its feed needs."""
        plan = self._plan
        return len(receipt.feeds) == 1 and bool(plan.one_to_one or plan.source.skipped_changes)

    def _differs_from_export(self, receipt: Receipt, live: Rehashed) -> bool:
        """Whether the old hash hid an edit. Upgrades the export too, which increments build on."""
        [feed] = receipt.feeds
        stored = self._manifest(feed.table, feed.partition, feed.attempt)
        return stored is not None and stored[1].old == live.old and stored[1].new != live.new

    def _with_single_feed(self, receipt: Receipt, live: Rehashed) -> Receipt:
        [feed], plan = receipt.feeds, self._state.plan
        old, partition = old_plan(plan), self._partition(feed)
        feed = replace(
            feed,
            fingerprint=live.upgrade(feed.fingerprint),
            shaped=feed.shaped and live.upgrade(feed.shaped),
        )
        if partition and feed.source_version == old.version_of(partition.version):
            # The next run then compares the partition, and does not take it to have changed.
            feed = replace(feed, source_version=plan.version_of(partition.version))
        if position := old.position_in(receipt.position):
            receipt = replace(receipt, position=plan.row_basis + position)
        return replace(receipt, feeds=(feed,))

    def _feed(self, feed: Feed) -> Feed:
        """Reads the feed's export, or a temporary one if the staging area has none."""
        if stored := self._manifest(feed.table, feed.partition, feed.attempt):
            return self._feed_from(feed, *stored)
        plan, partition = self._plan_of(feed.table), self._partition(feed)
        feeders = [Feeder(plan, partition)] if partition else []
        with temporary_exports(self._migration, plan, feeders) as exports:
            for export in exports:
                # ${exported_at} comes from the attempt.
                dated = replace(export, attempt=feed.attempt or export.attempt)
                return self._feed_from(feed, dated, self._rehasher.export(dated))
        return feed

    def _feed_from(self, feed: Feed, export: Manifest, exported: Rehashed) -> Feed:
        plan, rehasher = self._plan_of(feed.table), self._rehasher
        if feed.rejected and not self._bucket.files(feed.rejected.files[0]):
            return feed
        feed = replace(
            feed,
            fingerprint=exported.upgrade(feed.fingerprint),
            rejected=feed.rejected and rehasher.set_aside(feed.rejected, export.fields),
        )
        is_as_loaded = feed.fingerprint == exported.new and feed.shaping == plan.shaping_key
        if not (feed.shaped and is_as_loaded):
            return feed
        # Under `sync: rows`, the old plan gives `_digest` the values that the target has.
        written = rehasher.export(as_loaded(old_plan(plan), feed, export))
        return replace(feed, shaped=written.upgrade(feed.shaped))

    def _manifest(
        self, table: TableName, partition: str, attempt: str
    ) -> tuple[Manifest, Rehashed] | None:
        """Upgrades a stored export, and returns it with its checksums. None if it is gone."""
        exports, plan = Exports(self._bucket, table), self._plan_of(table)
        if not (stored := exports.intact(partition, attempt)):
            return None
        layers, found = list[Manifest](), Rehashed()
        for layer in stored.layers:
            found += self._rehasher.export(layer)
            if layer.fingerprint not in (found.old, found.new):
                return None
            layers.append(
                replace(
                    layer,
                    stored=found.new,
                    settled=found.new,
                    digest=plan.digest,
                    recipe=plan.recipe if layer.recipe == old_plan(plan).recipe else layer.recipe,
                    base=layers[0] if layers else None,
                )
            )
        if layers[-1] != stored:
            exports.write(layers[-1])
        return layers[-1], found

    def _delivery_keys(self) -> list[str]:
        """Of each partition's last append, and of those that were cut short."""
        done, pending = (
            [file.key for file in self._bucket.files(self._receipts.root + folder)]
            for folder in ("appended/", "appending/")
        )
        return [*{key.rpartition("/")[0]: key for key in done}.values(), *pending]

    def _delivery(self, key: str) -> None:
        if not (delivery := self._bucket.read(key, Delivery)):
            return
        feed, plan = delivery.feed, self._plan_of(delivery.feed.table)
        is_held = any(slot.partition in feed.targets for slot in self._state.slots)
        if plan.name == feed.table and feed.shaping != plan.shaping_key and is_held:
            raise MigrationError(
                "Its rows were appended under another transform, add_columns or unique_key. Put "
                "the settings back, or drop the target partitions that hold the rows: "
                f"{', '.join(feed.targets)}."
            )
        displaced = (self._rehasher.set_aside(rows, delivery.fields) for rows in feed.displaced)
        feed = replace(self._feed(feed), displaced=tuple(displaced))
        self._rewrite(key, delivery, replace(delivery, feed=feed))

    def _clear_positions_of_differences(self) -> None:
        """Applying changes compares nothing, so it would keep a difference that the hash hid."""
        migration, plan = self._migration, self._state.plan
        partitions = self._state.partitions[plan.name]
        receipts = {
            key: receipt
            for key, receipt in self._receipts.read_for(None).items()
            if key in partitions and plan.position_in(receipt.position)
        }
        on_source = migration.source.fingerprints(plan, receipts)
        log, patcher = migration.source.change_log(), migration.target.patcher()
        comparer = RowComparer(plan, log, patcher, self._bucket)
        for key, receipt in receipts.items():
            comparison = Comparison(on_source.get(key, EMPTY), receipt.fingerprint)
            verified = Verified(plan, partitions[key], comparison, "source moved on")
            if not (comparison.equal or comparer.apart_from_changes(verified).comparison.equal):
                self._rewrite_receipt(receipt, replace(receipt, position=""))

    def _plan_of(self, table: TableName) -> TablePlan:
        """Any plan can read the exports of a table that has left the source."""
        return next((plan for plan in self._state.plans if plan.name == table), self._state.plan)

    def _partition(self, feed: Feed) -> Partition | None:
        return self._state.partitions.get(feed.table, {}).get(feed.partition)
