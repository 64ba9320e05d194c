"""Delivers a source partition beside other rows, exactly once.

Announce, seal, deliver, record. Whoever claims the partition next finishes a sealed parcel.
"""

import time

from migration_assets.model.accounts import as_loaded, is_current, set_aside_of
from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import EMPTY, total
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Imported
from migration_assets.model.receipt import Delivery, Feed
from migration_assets.targets.base import Claim, Parcel
from migration_assets.transfer.job import Feeder, Results, TableJob, feed_of
from migration_assets.transfer.moving.append_keys import without_conflicts
from migration_assets.transfer.moving.checking import Loaded
from migration_assets.transfer.moving.delivering import find_delivered, finish_delivery
from migration_assets.transfer.moving.exporting import export_one
from migration_assets.transfer.moving.publishing import discard_superseded
from migration_assets.transfer.moving.shaping import shape
from migration_assets.transfer.planning.survey import target_version

_CHANGED = (
    "Rows that were appended have since changed or gone on the source, and `mode: append` only "
    "adds. To start again, drop the target partitions that hold them: {targets}."
)


_RESHAPED = (
    "Its rows were appended under another transform, add_columns or unique_key, and `mode: append` "
    "only adds. Put the settings back, or drop the target partitions that hold them: {targets}."
)


def append(job: TableJob, feeder: Feeder) -> Results:
    started, key = time.monotonic(), feeder.partition.id
    names = None if job.plan.unique_key else [f"{feeder.plan.name}/{key}"]
    with job.claim(names) as claim:
        for parcel in claim.parcels():
            _recover(job, claim, parcel)
        last = job.receipts.delivery(*feeder.name) or _mirrored_before(job, feeder)
        if last and not job.is_same_source(last.origins):
            raise MigrationError(
                f"A migration from {last.origins[0]} has appended a table of this name through the "
                "same staging folder. Give each source a folder of its own."
            )
        previous = last if last and not _was_dropped(job, last) else None
        old = job.exports(feeder.plan.name).intact(key, previous.feed.attempt) if previous else None
        if previous and previous.feed.shaping != feeder.plan.shaping_key:
            raise MigrationError(_RESHAPED.format(targets=", ".join(previous.feed.targets)))
        export = old if old and _is_unchanged(job, feeder, old) else export_one(job, feeder)
        if export is None:
            return {}
        discard_superseded(job, [export], [last.feed] if last else [])
        is_as_before = previous and export is old and is_current(feeder.plan, previous.feed)
        if old and previous:
            old = as_loaded(feeder.plan, previous.feed, old)
        manifest = old if old and is_as_before else shape(job, feeder.plan, claim, export)
        comparison, has_added, feed = _deliver(job, feeder, claim, manifest, old, previous, last)
    discard_superseded(job, [manifest])
    version = target_version(job.plan, job.live.slots([key] if job.state.aligned else None))
    seconds = time.monotonic() - started
    imported = Imported(
        feeder.plan,
        feeder.partition,
        feeder.version,
        version,
        comparison,
        seconds,
        manifest if has_added else None,
        set_aside_of(feed, {}),
    )
    return {feeder.name: imported}


def _mirrored_before(job: TableJob, feeder: Feeder) -> Delivery | None:
    """Rows that arrived under another mode count as delivered."""
    key = feeder.partition.id if job.state.aligned else None
    for receipt in job.receipts.read_for(key).values():
        for feed in receipt.feeds:
            if feed.name == feeder.name and job.is_same_source(receipt.origins):
                return Delivery(
                    origins=receipt.origins, feed=feed, sequence=0, fields=receipt.fields, before=()
                )
    return None


def _was_dropped(job: TableJob, delivery: Delivery) -> bool:
    """Whether its target partitions are gone, and not because all its rows have expired."""
    feed = delivery.feed
    if job.live.slots(feed.targets):
        return False
    old = job.plan.target.has_ttl and job.exports(feed.table).intact(feed.partition, feed.attempt)
    return not old or job.live.rows_present(old, feed.targets, instant=job.instant())[0].rows > 0


def _refuse_second_delivery(job: TableJob, manifest: Manifest, receiving: set[str]) -> None:
    if job.live.rows_present(manifest, receiving, instant=None)[1].rows:
        raise MigrationError(
            "Some of these rows were appended before and would arrive twice: the staging folder "
            "has lost its receipts, or the source has a new partition key. Restore the receipts, "
            f"or drop the target partitions that hold the rows: {', '.join(sorted(receiving))}."
        )


def _is_unchanged(job: TableJob, feeder: Feeder, old: Manifest) -> bool:
    if old.fields != feeder.plan.fields or not old.is_comparable or job.must_export(feeder):
        return False
    now = job.look_at_source(feeder.plan, [old.partition])
    return now.get(old.partition, EMPTY) == old.fingerprint and feeder.name not in job.distrusted


def _deliver(
    job: TableJob,
    feeder: Feeder,
    claim: Claim,
    manifest: Manifest,
    old: Manifest | None,
    previous: Delivery | None,
    last: Delivery | None,
) -> tuple[Comparison, bool, Feed]:
    scratch = claim.scratch
    targets = set(previous.feed.targets if previous else ())
    changed = MigrationError(_CHANGED.format(targets=", ".join(sorted(targets))))
    if previous is None:
        comparison = Loaded(job, feeder.plan, scratch, [manifest]).check_whole(manifest)
    elif manifest.fingerprint.rows > previous.feed.written.rows:
        if not old or old.fields != manifest.fields or not old.is_comparable:
            raise changed
        scratch.load_additions(manifest, old)
        added = total(scratch.fingerprints(manifest.fields, settled=False).values())
        comparison = Comparison(manifest.fingerprint, previous.feed.written + added)
        if not comparison.equal:
            raise changed
    else:
        has_same_columns = previous.fields == manifest.fields
        if manifest.fingerprint.rows < previous.feed.written.rows or (
            has_same_columns and manifest.fingerprint != previous.feed.written
        ):
            raise changed
        comparison = find_delivered(job, manifest, previous.feed)
    staged = scratch.slots()
    receiving = {slot.partition for slot in staged}
    feed = feed_of(feeder.plan, manifest, targets | receiving)
    feed = without_conflicts(job, claim, feed, previous.feed.displaced if previous else ())
    live = job.live.slots(receiving)
    if live and not last and job.may_have_arrived(feeder):
        _refuse_second_delivery(job, manifest, receiving)
    delivery = Delivery(
        origins=job.origins,
        feed=feed,
        sequence=last.sequence + 1 if last else 1,
        fields=manifest.fields,
        before=tuple((*slot, state.blocks[1]) for slot, state in live.items() if state.blocks),
    )
    # Sealing even an empty table proves that the claim is still ours.
    if staged or manifest is not old:
        job.receipts.announce_delivery(scratch.token, delivery)
        checked = scratch.slots() if job.plan.unique_key else staged
        finish_delivery(job, claim, scratch.seal(), delivery, manifest, checked)
    return comparison, bool(staged), feed


def _recover(job: TableJob, claim: Claim, parcel: Parcel) -> None:
    delivery = job.receipts.pending_delivery(parcel.token)
    if delivery is None:
        raise MigrationError(
            f"An append that was cut short left the table {parcel.token}_sealed on the target, "
            "and the staging folder no longer says what it is. Restore the folder's receipts."
        )
    feed = delivery.feed
    manifest = job.exports(feed.table).intact(feed.partition, feed.attempt)
    plan = job.plan_for(feed)
    if feed.shaping != plan.shaping_key:
        raise MigrationError(
            f"An append of {feed.table} was cut short, and its transform, add_columns or "
            "unique_key has changed since. Put the settings back until a run has finished it."
        )
    finish_delivery(
        job, claim, parcel, delivery, manifest and as_loaded(plan, feed, manifest), None
    )
