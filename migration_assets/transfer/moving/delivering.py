"""Delivers a sealed append, reads it back, and only then records it."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from migration_assets.model.errors import MigrationError, ReadBackError, TransientError
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison
from migration_assets.model.partition import Slot
from migration_assets.model.receipt import Delivery, Feed
from migration_assets.model.shaping import ShapedExport
from migration_assets.targets.base import Claim, Parcel
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.moving.live_writes import LiveWrite, Slots, deliver


class MissingRowsError(MigrationError):
    """The target lacks some of an export's rows."""


def finish_delivery(
    job: TableJob,
    claim: Claim,
    parcel: Parcel,
    delivery: Delivery,
    manifest: Manifest | None,
    checked: Slots | None,
) -> None:
    """`checked` is what the parcel held when it was sealed, or None if an earlier try left it."""
    waiting = parcel.slots()
    if checked is not None and _rows(waiting) != _rows(checked):
        # Its announcement stays, since a newer run may have taken the parcel.
        parcel.drop()
        raise TransientError(f"The rows to append to {job.plan.target.name} left their table.")
    if job.plan_for(delivery.feed).replaces_conflicts:
        ids, merged = {slot.partition for slot in waiting}, claim.another_scratch()
        judged = job.live.slots(ids)
        job.migration.target.shaper().merge(job.plan, merged, parcel)
        LiveWrite(job, merged, ids, judged, None).swap(claim)
    else:
        before = {Slot(partition, shard): number for partition, shard, number in delivery.before}
        arrived = parcel.arrived(before, manifest) if checked is None else set()
        if not deliver(job, parcel, waiting, arrived) or checked is None:
            skipped = _with_no_insert(job, waiting.keys() - arrived, before)
            _read_back(job, parcel, delivery, manifest, skipped, skipped == (checked or {}).keys())
    _record(job, parcel, delivery)


def find_delivered(job: TableJob, manifest: Manifest, feed: Feed) -> Comparison:
    """Scans the target for an export's rows, and raises if it lacks any."""
    if isinstance(manifest, ShapedExport) and job.plan.unique_key:
        manifest = replace(manifest, displaced=job.receipts.displaced(job.plan, feed))
    comparison = Comparison(*job.live.rows_present(manifest, feed.targets, instant=job.instant()))
    if not comparison.equal:
        raise _missing(feed, str(comparison))
    return comparison


def _read_back(
    job: TableJob,
    parcel: Parcel,
    delivery: Delivery,
    manifest: Manifest | None,
    skipped: set[Slot],
    is_all_skipped: bool,
) -> None:
    error = None
    # Rows may expire as they arrive, so with a TTL only a scan can tell.
    if skipped and not job.plan.target.has_ttl:
        error = _missing(delivery.feed, f"partition {min(skipped).partition} got none")
    elif manifest:
        try:
            find_delivered(job, manifest, delivery.feed)
        except MissingRowsError as missing:
            error = missing
    if not error:
        return
    is_still_waiting = not skipped.isdisjoint(parcel.slots())
    if skipped and (is_still_waiting or is_all_skipped):
        if not is_still_waiting:
            parcel.drop()
        raise ReadBackError(
            f"{job.plan.target.name} accepted an append, but partition {min(skipped).partition} "
            "got none of its rows. The next run delivers them again."
        )
    # Some rows have arrived, and the record keeps them from arriving twice.
    _record(job, parcel, delivery)
    raise error


def _missing(feed: Feed, how: str) -> MissingRowsError:
    return MissingRowsError(
        f"Appended rows are missing or altered on the target: {how}. To deliver them "
        f"again, drop the target partitions that hold the rest: {', '.join(feed.targets)}."
    )


def _with_no_insert(
    job: TableJob, slots: Collection[Slot], before: Mapping[Slot, int]
) -> set[Slot]:
    live = job.live.slots({slot.partition for slot in slots}) if slots else {}
    grown = {s for s, now in live.items() if now.blocks and now.blocks[1] > before.get(s, -1)}
    return set(slots) - grown


def _rows(slots: Slots) -> dict[Slot, int]:
    return {slot: state.rows for slot, state in slots.items()}


def _record(job: TableJob, parcel: Parcel, delivery: Delivery) -> None:
    job.receipts.record_delivery(delivery)
    parcel.drop()
    job.receipts.withdraw_delivery(parcel.token)
