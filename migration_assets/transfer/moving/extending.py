"""Adds a partition's new rows to those that are live, at a cost that follows the new rows."""

from collections.abc import Mapping

from migration_assets.model.fingerprint import EMPTY, Fingerprint, total
from migration_assets.model.manifest import Manifest
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.receipt import Receipt
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import Feeder, TableJob

_FEWEST_ROWS = 10_000
# Each refresh exports the whole tail again, so a long one makes way for a new base.
_LONGEST_TAIL = 0.25


def extendable_export(
    job: TableJob, feeder: Feeder, receipt: Receipt | None, live: Mapping[Slot, SlotState]
) -> Manifest | None:
    """The export that the live partition still equals, if a tail can be built on it."""
    plan = feeder.plan
    if not receipt or receipt.fingerprint.rows < _FEWEST_ROWS or not receipt.describes(live):
        return None
    if plan.has_ttl or plan.source.engine.merges_rows or plan.target.engine.name != "MergeTree":
        return None
    if (
        job.must_reload(feeder)
        or job.is_suspect(feeder)
        or [feed.name for feed in receipt.feeds] != [feeder.name]
    ):
        return None
    if receipt.feeds[0].source_version == feeder.version:
        return None  # it differs in a way that no version shows
    manifest = job.exports(plan.name).intact(feeder.partition.id, receipt.feeds[0].attempt)
    if not manifest or (manifest.recipe, manifest.fingerprint) != (
        plan.recipe,
        receipt.fingerprint,
    ):
        return None
    base = manifest.base or manifest
    is_short = manifest.fingerprint.rows < (1 + _LONGEST_TAIL) * base.fingerprint.rows
    return manifest if base.mark and is_short else None


def extend(
    job: TableJob, claim: Claim, manifest: Manifest, previous: Manifest, receipt: Receipt
) -> dict[Slot, Fingerprint] | None:
    """Puts the whole partition in the claim's scratch table and returns its fingerprints.

    None if the tail does more than add rows, or the live partition has changed meanwhile.
    """
    base = previous.base or previous
    if not manifest.base or manifest.base.attempt != base.attempt:
        return None
    piece = claim.another_scratch()
    if previous.base and previous.rows_in_files and manifest.rows_in_files:
        piece.load_additions(manifest, previous)
    else:
        piece.load([manifest])
    added = piece.fingerprints(manifest.fields, settled=True)
    is_own = {slot.partition for slot in added} <= {manifest.partition}
    if not is_own or receipt.fingerprint + total(added.values()) != manifest.fingerprint:
        return None
    piece.link_live(job.live.slots([manifest.partition]))
    if not receipt.describes(job.live.slots([manifest.partition])):
        return None
    claim.scratch.absorb(piece)
    before = {Slot(manifest.partition, n): share.fingerprint for n, share in receipt.shares.items()}
    return {slot: before.get(slot, EMPTY) + added.get(slot, EMPTY) for slot in {*before, *added}}
