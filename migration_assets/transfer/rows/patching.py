"""Applies changed rows to partitions, each from the position in its receipt.

A patch replaces every row that has a changed key, so applying one twice does no harm. Receipts
follow by arithmetic: what was there, less the rows superseded, plus those that were loaded.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from migration_assets.model.errors import BadExportError, MigrationError
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.manifest import Manifest, Snapshot
from migration_assets.model.outcome import Comparison, Imported, Notice
from migration_assets.model.partition import Slot
from migration_assets.model.plan import Mode
from migration_assets.model.receipt import Receipt
from migration_assets.model.row_sync import Patch, Sums
from migration_assets.staging.keys import folder, new_attempt
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import Feeder, Results, TableJob, feed_of
from migration_assets.transfer.moving import publishing
from migration_assets.transfer.moving.checking import CollapseError, Loaded
from migration_assets.transfer.moving.exporting import manifest_of
from migration_assets.transfer.moving.mirror import mirror
from migration_assets.transfer.moving.ownership import Ownership
from migration_assets.transfer.moving.regroup import Change, regroup
from migration_assets.transfer.moving.shaping import shape
from migration_assets.transfer.planning.survey import slots_by_partition, target_version

# Past this many changed keys, reloading a partition takes less time and memory.
MOST_KEYS = 1_000_000
_BATCH_KEYS, _BATCH_PARTITIONS = 100_000, 50


@dataclass(frozen=True)
class _Start:
    position: str
    keys: int
    # None for a partition that began after the first load.
    receipt: Receipt | None


def sort_out(job: TableJob, feeders: Sequence[Feeder]) -> tuple[list[list[Feeder]], list[Feeder]]:
    """Batches to patch, and the partitions to load whole."""
    batches, whole, size = list[list[Feeder]](), [], math.inf
    for feeder in feeders:
        has_rows = bool(job.state.watched(feeder.partition.id))
        start = _start(job, feeder, has_rows=has_rows)
        if start is None and not (
            _is_irreplaceable(job) and (has_rows or job.receipts.read(feeder.partition.id))
        ):
            whole.append(feeder)
            continue
        keys = start.keys if start else 0
        if size + keys > _BATCH_KEYS or len(batches[-1]) == _BATCH_PARTITIONS:
            batches.append([])
            size = 0
        batches[-1].append(feeder)
        size += keys
    return batches, whole


def is_quick(job: TableJob, feeder: Feeder) -> bool:
    """Whether it can be patched with no scan of the whole partition."""
    slots = job.state.watched(feeder.partition.id)
    start = _start(job, feeder, has_rows=bool(slots))
    return start is not None and (start.receipt is None or start.receipt.describes(slots))


def patch(job: TableJob, feeders: Sequence[Feeder]) -> Results:
    prefix, bucket = patches_folder(job) + folder(new_attempt()), job.migration.bucket
    try:
        with job.claim([feeder.partition.id for feeder in feeders]) as claim:
            results = _Patching(job, feeders, claim, prefix).run()
    except (BadExportError, CollapseError) as error:
        if _is_irreplaceable(job):
            raise
        job.report(Notice(job.plan.name, f"Reloading instead of applying changes. {error}"))
        results = {}
    finally:
        bucket.delete(file.key for file in bucket.files(prefix))
    for feeder in (feeder for feeder in feeders if feeder.name not in results):
        if _is_irreplaceable(job):
            results[feeder.name] = _stop(job)
        elif job.plan.one_to_one:
            results |= mirror(job, [feeder])
        else:
            results |= regroup(job, Change(feeder.partition.id, refresh=[feeder]))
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


def _start(job: TableJob, feeder: Feeder, *, has_rows: bool) -> _Start | None:
    """None if the changed keys do not account for all that the partition lacks."""
    plan, key = job.plan, feeder.partition.id
    is_copy = not plan.source.skipped_changes
    if not feeder.partition.position:
        return None
    if is_copy and (not has_rows or job.must_export(feeder) or job.is_suspect(feeder)):
        return None
    receipt, position = job.receipts.read(key), ""
    if receipt:
        position = plan.position_in(receipt.position) or ""
        if not position or not job.is_same_source(receipt.origins):
            return None
    elif is_copy:
        return None
    keys = job.migration.source.change_log().pending(plan, key, position)
    if keys is None or (is_copy and keys > MOST_KEYS):
        return None
    return _Start(position, keys, receipt)


def _carrying(draft: Receipt, old: Receipt | None) -> Receipt:
    """A patch replaces no part, so those that swaps have replaced stay on record."""
    kept = {n: share.replaced for n, share in old.shares.items()} if old else {}
    return replace(
        draft, shares={n: replace(s, replaced=kept.get(n)) for n, s in draft.shares.items()}
    )


class _Patching:
    def __init__(self, job: TableJob, feeders: Sequence[Feeder], claim: Claim, prefix: str) -> None:
        self._job, self._plan, self._claim, self._prefix = job, job.plan, claim, prefix
        self._patcher, self._started = job.migration.target.patcher(), time.monotonic()
        self._feeders = {feeder.partition.id: feeder for feeder in feeders}
        self._slots = job.live.slots(self._feeders)
        self._live = slots_by_partition(self._slots)

    def run(self) -> Results:
        """Leaves out the partitions that must be loaded whole."""
        job, starts, before = self._job, dict[str, _Start](), dict[str, dict[Slot, Sums]]()
        for key, feeder in self._feeders.items():
            start = _start(job, feeder, has_rows=bool(self._live[key]))
            if start and (held := self._held(key, start.receipt)) is not None:
                starts[key], before[key] = start, held
        manifests, loaded, comparisons, superseded = self._load(starts)
        drafts, patches = [], {}
        deleted = self._patcher.deleted_rows(self._plan, self._claim.scratch) if superseded else {}
        for key in starts:
            gone = {slot: sums for slot, sums in superseded.items() if slot.partition == key}
            drafts.append(
                _carrying(
                    self._draft(manifests[key], before[key], loaded, gone), starts[key].receipt
                )
            )
            partition, now = self._feeders[key].partition, int(time.time())
            patches[key] = Patch(
                superseded_rows=sum(sums.written.rows for sums in gone.values()),
                live_rows=drafts[-1].fingerprint.rows,
                lag_seconds=max(0, now - min(partition.written_at, default=now))
                if starts[key].keys
                else 0,
                deleted_rows=deleted.get(key, 0),
            )
        earlier = {key: start.receipt for key, start in starts.items() if start.receipt}
        published = publishing.publish(job, self._claim, drafts, self._slots, earlier, adding=True)
        live = slots_by_partition(published.slots)
        return {
            feeder.name: published.refused.get(key)
            or Imported(
                self._plan,
                feeder.partition,
                feeder.version,
                target_version(self._plan, live[key]),
                comparisons[key],
                time.monotonic() - self._started,
                manifests[key],
                patch=patches[key],
            )
            for key, feeder in self._feeders.items()
            if key in starts
        }

    def _held(self, key: str, receipt: Receipt | None) -> dict[Slot, Sums] | None:
        """What the partition holds. None unless this migration wrote just that."""
        job, shares = self._job, receipt.shares if receipt else {}
        if (
            receipt
            and receipt.describes(self._live[key])
            and not job.is_suspect(self._feeders[key])
        ):
            held = {Slot(key, n): Sums(share.fingerprint) for n, share in shares.items()}
            exported = Sums(exported=receipt.feeds[0].fingerprint)
            return held | {Slot(key, 0): held.get(Slot(key, 0), Sums()) + exported}
        # A run may have died between its patch and its receipt, on any shard.
        found = self._patcher.sums(self._plan, [key])
        intended = [r for r in Ownership(job).intended if r.partition == key]
        for shard in {*shares, *(slot.shard for slot in found)}:
            known = [own.get(shard) for own in (shares, *(r.shares for r in intended))]
            if found.get(Slot(key, shard), Sums()).written not in (
                share.fingerprint if share else EMPTY for share in known
            ):
                return None
        return found

    def _load(
        self, starts: Mapping[str, _Start]
    ) -> tuple[
        dict[str, Manifest], dict[Slot, Fingerprint], dict[str, Comparison], dict[Slot, Sums]
    ]:
        job, plan, scratch = self._job, self._plan, self._claim.scratch
        nothing = Snapshot(route=plan.row_route, stored=EMPTY, settled=EMPTY)
        manifests = {key: self._manifest(key, nothing) for key in starts}
        comparisons = dict.fromkeys(starts, Comparison(EMPTY, EMPTY))
        if not (positions := {key: start.position for key, start in starts.items() if start.keys}):
            return manifests, {}, comparisons, {}
        keys, snapshots = job.migration.source.change_log().export(plan, positions, self._prefix)
        manifests |= {key: self._manifest(key, snapshot) for key, snapshot in snapshots.items()}
        loaded = Loaded(job, plan, scratch, [manifests[key] for key in positions])
        if {slot.partition for slot in loaded.slots} - positions.keys():
            raise BadExportError("Some rows belong to another partition.")
        comparisons |= {key: loaded.check_partition(manifests[key]) for key in positions}
        superseded = self._patcher.supersede(plan, scratch, positions, keys)
        return manifests, loaded.slots, comparisons, superseded

    def _manifest(self, key: str, snapshot: Snapshot) -> Manifest:
        job, prefix = self._job, self._prefix + folder(key)
        files = tuple(job.migration.bucket.files(prefix)) if snapshot.fingerprint.rows else ()
        seconds = time.monotonic() - self._started
        export = replace(
            manifest_of(self._feeders[key], snapshot, new_attempt(), files), seconds=seconds
        )
        return shape(job, self._plan, self._claim, export)

    def _draft(
        self,
        manifest: Manifest,
        before: Mapping[Slot, Sums],
        loaded: Mapping[Slot, Fingerprint],
        gone: Mapping[Slot, Sums],
    ) -> Receipt:
        key = manifest.partition
        shares = {
            slot: before.get(slot, Sums()).written
            - gone.get(slot, Sums()).written
            + loaded.get(slot, EMPTY)
            for slot in {*before, *loaded}
        }
        kept = sum(before.values(), Sums()).exported - sum(gone.values(), Sums()).exported
        feed = feed_of(self._plan, manifest, {key})
        written = sum((own for slot, own in shares.items() if slot.partition == key), EMPTY)
        # No export holds the partition as it is now.
        feed = replace(
            feed, attempt="", fingerprint=kept + feed.fingerprint, shaped=feed.shaped and written
        )
        return publishing.draft_receipt(self._job, key, [feed], shares)
