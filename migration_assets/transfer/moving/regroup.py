"""Loads target partitions that several source partitions feed: all of them are published together.

Only the target partitions that a change touches are rebuilt. Their other feeders come from
the exports that the receipts name.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from migration_assets.model.accounts import is_current, lost_to_conflicts, set_aside_of
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.outcome import Comparison, Imported
from migration_assets.model.partition import Slot
from migration_assets.model.plan import Mode
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import Feeder, FeedName, Results, TableJob
from migration_assets.transfer.moving import publishing
from migration_assets.transfer.moving.assembly import Assembly
from migration_assets.transfer.moving.losses import refuse_undoing_restore
from migration_assets.transfer.moving.ownership import ForeignRowsError, Ownership
from migration_assets.transfer.moving.shaping import discard
from migration_assets.transfer.planning.survey import slots_by_partition, target_version


@dataclass(frozen=True)
class Change:
    # The one target partition concerned; None where source and target ids differ.
    partition: str | None
    refresh: list[Feeder] = field(default_factory=list)
    restore: list[Feed] = field(default_factory=list)
    remove: set[FeedName] = field(default_factory=set)


def regroup(job: TableJob, change: Change) -> Results:
    with job.claim(None if change.partition is None else [change.partition]) as claim:
        return _Rebuild(job, change, claim).run()


class _Rebuild:
    def __init__(self, job: TableJob, change: Change, claim: Claim) -> None:
        self._job, self._change, self._claim, self._started = job, change, claim, time.monotonic()
        self._ids = None if change.partition is None else [change.partition]
        self._ownership, self._assembly = Ownership(job), Assembly(job, claim)
        self._slots = job.live.slots(self._ids)
        self._live = slots_by_partition(self._slots)
        receipts = job.receipts.read_for(change.partition)
        self._receipts = {key: r for key, r in receipts.items() if self._ownership.ours(r)}
        self._feeds = {key: self._current_feeds(receipt) for key, receipt in self._receipts.items()}
        self._published = {
            name: feed for feeds in self._feeds.values() for name, feed in feeds.items()
        }
        self._fed: dict[FeedName, set[str]] = defaultdict(set)
        for receipt in (*self._receipts.values(), *self._ownership.intended):
            for feed in receipt.feeds if change.partition in (None, receipt.partition) else ():
                self._fed[feed.name].add(receipt.partition)
        self._intact: dict[str, bool] = {}
        self._written: dict[str, Receipt] = {}
        self._blocked: dict[str, MigrationError] = {}

    def run(self) -> Results:
        change, assembly = self._change, self._assembly
        unchanged = self._unchanged()
        due: dict[FeedName, Feed | None] = {
            f.name: None for f in change.refresh if f.name not in unchanged
        }
        due |= {feed.name: feed for feed in change.restore}
        changing = {*due, *change.remove}
        affected = {key for key in self._receipts if not self._is_intact(key, by_value=False)}
        tried: set[FeedName] = set(change.remove)
        while True:
            self._load(due)
            tried |= due.keys()
            changing |= {name for name, piece in assembly.pieces.items() if piece.is_new}
            affected |= {key for name in changing for key in self._targets(name)}
            others = {name for key in affected for name in self._feeds.get(key, ())} - tried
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

    def _current_feeds(self, receipt: Receipt) -> dict[FeedName, Feed]:
        keys = {plan.name: plan.source.partition_by for plan in self._job.state.plans}
        feeds = {}
        for feed in receipt.feeds:
            if keys.get(feed.table, feed.partition_by) == feed.partition_by or self._job.feeder(
                feed.name
            ):
                feeds[feed.name] = feed
            elif self._job.plan.mode is not Mode.OVERWRITE and feed.name not in self._change.remove:
                raise MigrationError(
                    f"The partition key of {feed.table} has changed, so its old rows would be kept "
                    "beside the new. Drop the target table, or set `mode: overwrite`."
                )
        return feeds

    def _is_intact(self, key: str, *, by_value: bool) -> bool:
        """Whether the live partition still holds what its receipt says."""
        receipt = self._receipts[key]
        if not by_value and key not in self._intact and receipt.describes(self._live[key]):
            return True
        if key not in self._intact:
            self._intact[key] = set(receipt.fields) == set(self._job.plan.written) and _shares(
                self._job.live.fingerprints(receipt.fields, [key]), key
            ) == {n: s.fingerprint for n, s in receipt.shares.items() if s.fingerprint != EMPTY}
        return self._intact[key]

    def _unchanged(self) -> dict[FeedName, Feed]:
        """Feeders whose rows are, value for value, in all their target partitions already."""
        found = {}
        for feeder in self._change.refresh:
            feed = self._published.get(feeder.name)
            if (
                not feed
                or self._job.must_export(feeder)
                or not is_current(feeder.plan, feed)
                or set(feed.targets) != self._fed[feeder.name]
            ):
                continue
            if any(self._feeds.get(key, {}).get(feeder.name) != feed for key in feed.targets):
                continue
            now = self._job.look_at_source(feeder.plan, [feeder.partition.id])
            if now.get(feeder.partition.id, EMPTY) == feed.fingerprint and all(
                self._is_intact(key, by_value=True) for key in feed.targets
            ):
                found[feeder.name] = replace(feed, source_version=feeder.version, restored=False)
        self._published |= found
        return found

    def _load(self, due: Mapping[FeedName, Feed | None]) -> None:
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
                    refuse_undoing_restore(self._job, self._published.get(name), piece.feed)
                except TransientError:
                    raise
                except MigrationError as error:
                    self._assembly.failures[name] = error

    def _targets(self, name: FeedName) -> set[str]:
        piece = self._assembly.pieces.get(name)
        return self._fed[name] | set(piece.feed.targets if piece else ())

    def _block(self, affected: set[str]) -> None:
        for name, error in self._assembly.failures.items():
            waiting = MigrationError(
                f"It shares a target partition with {name[1]} of {name[0]}, which failed. {error}"
            )
            self._blocked |= dict.fromkeys(self._would_feed(name, affected) & affected, waiting)
        for key in affected - self._blocked.keys():
            if not self._ownership.may_replace(self._live[key], self._receipts.get(key)):
                self._blocked[key] = ForeignRowsError(self._job, key)

    def _would_feed(self, name: FeedName, affected: set[str]) -> set[str]:
        manifest = self._job.exported.get(name)
        # Computed columns may send the rows anywhere.
        is_as_exported = not any(plan.shaping_key for plan in self._job.state.plans)
        if self._ids is None and manifest and is_as_exported:
            try:
                return self._targets(name) | self._job.live.partitions_for(manifest)
            except TransientError:
                raise
            except MigrationError:
                return affected
        is_refreshed = any(feeder.name == name for feeder in self._change.refresh)
        return affected if is_refreshed else self._targets(name)

    def _publish(self, affected: set[str]) -> None:
        job, pieces = self._job, self._assembly.pieces
        if not affected:
            return
        staged, collapsing = self._assembly.staged(affected)
        feeds = defaultdict(list)
        for piece in pieces.values():
            for key in piece.feed.targets:
                feeds[key].append(piece.feed)
        drafts = {
            key: replace(
                publishing.draft_receipt(job, key, feeds[key], staged),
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
        publishing.record(job, [drafts[key] for key in ready if key in equal], self._slots)
        self._blocked |= publishing.publish(
            job,
            self._claim,
            [drafts[k] for k in ready if k not in equal],
            self._slots,
            self._receipts,
            refreshed=[piece.feed for piece in pieces.values() if piece.is_new],
        ).refused
        ready = [key for key in ready if key not in self._blocked]
        self._written = {key: drafts[key] for key in ready}
        outdated = [self._receipts[key] for key in ready if key in self._receipts]
        discard(
            job,
            (r.displaced for r in (*outdated, *(d for k, d in drafts.items() if k not in ready))),
        )
        for key in ready:
            if not feeds[key]:
                job.receipts.remove(key)

    def _equal_already(self, staged: dict[Slot, Fingerprint], keys: Iterable[str]) -> set[str]:
        job, instant = self._job, self._job.instant()
        has_more = any(plan.target_may_hold_more for plan in job.state.plans)
        keys = [
            key
            for key in keys
            if (self._live[key] or (instant and key in self._receipts))
            and not (has_more and key in self._blocked)
        ]
        if not keys:
            return set()
        if instant:
            staged = self._claim.scratch.fingerprints(
                job.plan.written, settled=True, instant=instant
            )
        live = job.live.fingerprints(job.plan.written, keys, instant=instant)
        return {key for key in keys if _shares(live, key) == _shares(staged, key)}

    def _note_new_versions(self, unchanged: Mapping[FeedName, Feed], affected: set[str]) -> None:
        keys = {key for key, is_intact in self._intact.items() if is_intact} - affected
        for key in keys:
            feeds = tuple(unchanged.get(name, feed) for name, feed in self._feeds[key].items())
            publishing.record(
                self._job, [replace(self._receipts[key], feeds=feeds)], self._live[key]
            )

    def _results(self, unchanged: Mapping[FeedName, Feed]) -> Results:
        job, assembly = self._job, self._assembly
        version = target_version(job.plan, job.live.slots(self._ids))
        seconds = (time.monotonic() - self._started) / max(1, len(assembly.pieces))
        results: Results = {}
        receipts = self._receipts | self._written
        for name in {*unchanged, *assembly.pieces, *self._change.remove, *assembly.failures}:
            piece, feeder = assembly.pieces.get(name), job.feeder(name)
            obstacles = (self._blocked[key] for key in self._targets(name) if key in self._blocked)
            if error := assembly.failures.get(name) or next(obstacles, None):
                results[name] = error
            elif feeder and (feed := piece.feed if piece else unchanged.get(name)):
                whole = piece.comparison if piece else Comparison(feed.written, feed.written)
                lost = lost_to_conflicts(feed, receipts)
                comparison = Comparison(whole.expected - lost, whole.found - lost)
                manifest = piece.manifest if piece and (piece.is_new or feed.restored) else None
                results[name] = Imported(
                    feeder.plan,
                    feeder.partition,
                    feed.source_version,
                    version,
                    comparison,
                    seconds,
                    manifest,
                    set_aside_of(feed, receipts),
                )
        named = [
            feed for r in (*self._receipts.values(), *self._ownership.intended) for feed in r.feeds
        ]
        new = {name: job.exported[name] for name in results if name in job.exported}
        for name, manifest in new.items():
            is_done = isinstance(results[name], Imported)
            if is_done or name in assembly.failures:
                publishing.discard_superseded(job, [manifest], () if is_done else named)
        return results


def _shares(fingerprints: Mapping[Slot, Fingerprint], key: str) -> dict[int, Fingerprint]:
    return {slot.shard: found for slot, found in fingerprints.items() if slot.partition == key}
