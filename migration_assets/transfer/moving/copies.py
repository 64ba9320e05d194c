"""Restores a partition from the copy of its rows that was kept on the target."""

from dataclasses import replace

from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import total
from migration_assets.model.outcome import Comparison
from migration_assets.staging.exports import KeptCopy
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.moving import publishing
from migration_assets.transfer.moving.ownership import ForeignRowsError, Ownership


def restore_copy(job: TableJob, copy: KeptCopy) -> int:
    """Publishes the copy's rows, and returns how many rows the partition then has."""
    plan, feed, key = job.plan, replace(copy.feed, restored=True), copy.feed.partition
    stored, publisher = {c.name for c in plan.target.stored_columns}, job.live.publisher()
    with job.claim([key]) as claim:
        live, receipt = job.live.slots([key]), job.receipts.read(key)
        is_shared = receipt and any(other.name != feed.name for other in receipt.feeds)
        if plan.shared or is_shared or not job.state.aligned:
            raise _by_hand(copy, "It shares its target partitions with others")
        if not stored.issuperset(field.name for field in copy.fields):
            raise _by_hand(copy, "A column has been renamed or dropped since")
        if not Ownership(job).may_replace(live, receipt):
            raise ForeignRowsError(job, key)
        publisher.load_copy(claim.scratch, copy.table, [n for n in copy.columns if n in stored])
        loaded = total(claim.scratch.fingerprints(copy.fields, settled=True).values())
        if loaded != copy.fingerprint:
            raise _by_hand(copy, f"Its copy has changed: {Comparison(copy.fingerprint, loaded)}")
        # Such a table cannot be reloaded, so it keeps its later changes and its place in the log.
        carries_on = receipt if plan.source.skipped_changes else None
        if carries_on:
            publisher.overlay_live(claim.scratch, key)
        staged = claim.scratch.fingerprints(plan.written, settled=True)
        if carries_on:
            whole = total(staged.values())
            feed = replace(carries_on.feeds[0], fingerprint=whole, shaped=feed.shaped and whole)
        draft = publishing.draft_receipt(job, key, [feed], staged)
        draft = replace(draft, position=carries_on.position if carries_on else "")
        earlier = {key: receipt} if receipt else {}
        for error in publishing.publish(
            job, claim, [draft], live, earlier, refreshed=()
        ).refused.values():
            raise error
    return draft.fingerprint.rows


def _by_hand(copy: KeptCopy, reason: str) -> MigrationError:
    return MigrationError(
        f"{reason}, so it cannot be restored. Its rows are in the table {copy.table} on the "
        "target: copy them back with SQL of your own."
    )
