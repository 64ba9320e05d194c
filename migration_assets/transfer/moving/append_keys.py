"""Appends to a table with a unique key. One delivery at a time, so each sees those before it."""

from dataclasses import replace

from migration_assets.model.fingerprint import total
from migration_assets.model.outcome import Comparison
from migration_assets.model.receipt import Feed
from migration_assets.model.shaping import SetAside
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.moving.checking import CollapseError
from migration_assets.transfer.moving.shaping import conflict_errors, settle_conflicts


def without_conflicts(
    job: TableJob, claim: Claim, feed: Feed, earlier: tuple[SetAside, ...]
) -> Feed:
    """Settles those of the claim's scratch table, and adds what that sets aside to the feed."""
    plan, scratch = job.plan, claim.scratch
    if not plan.unique_key:
        return feed
    displaced = settle_conflicts(job, claim, scratch, {slot.partition for slot in scratch.slots()})
    for error in conflict_errors(job, displaced).values():
        raise error
    if plan.target.engine.merges_rows and not plan.rows_may_combine:
        stored, settled = (
            total(scratch.fingerprints(plan.written, settled=flag).values())
            for flag in (False, True)
        )
        if stored != settled:
            raise CollapseError(plan, Comparison(stored, settled))
    return replace(feed, displaced=(*earlier, *displaced.values()))
