"""Publishes checked partitions, with a receipt on either side of the write."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Manifest
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.receipt import Feed, Intent, Receipt, Share
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.moving.live_writes import BusyError, LiveWrite, Slots
from migration_assets.transfer.moving.losses import keep_if_shrinking
from migration_assets.transfer.moving.target_columns import endangered_values
from migration_assets.transfer.planning.survey import slots_by_partition


def draft_receipt(
    job: TableJob, partition: str, feeds: Sequence[Feed], staged: Mapping[Slot, Fingerprint]
) -> Receipt:
    shares = {s.shard: Share(fingerprint=f) for s, f in staged.items() if s.partition == partition}
    return Receipt(
        partition=partition,
        origins=job.origins,
        fields=job.plan.written,
        feeds=tuple(feeds),
        shares=shares,
        position=_position(job, feeds),
    )


def _position(job: TableJob, feeds: Sequence[Feed]) -> str:
    """Only rows of the version that was listed are known to have all changes up to that look."""
    feeder = job.feeder(feeds[0].name) if len(feeds) == 1 else None
    if not feeder or feeds[0].restored or feeds[0].source_version != feeder.version:
        return ""
    return feeder.partition.position and feeder.plan.row_basis + feeder.partition.position


@dataclass(frozen=True)
class Published:
    # The live slots that hold our rows and no others.
    slots: Slots
    # The partitions that were left as they are, each with the reason.
    refused: dict[str, MigrationError]


def publish(
    job: TableJob,
    claim: Claim,
    drafts: Sequence[Receipt],
    judged: Slots,
    earlier: Mapping[str, Receipt],
    *,
    refreshed: Iterable[Feed] | None = None,
    adding: bool = False,
) -> Published:
    """Writes the claim's scratch table to the live one, under every rule that protects its rows.

    `judged` is what the caller found that it may replace, and `earlier` has its receipts.
    `refreshed` has the source partitions that were read anew; by default, all that the drafts name.
    With `adding`, the scratch table is a batch of changed rows, which is attached.
    """
    ids = {draft.partition for draft in drafts}
    judged = {slot: state for slot, state in judged.items() if slot.partition in ids}
    refused = endangered_values(job, judged, claim.scratch if adding else None)
    drafts, ids = [d for d in drafts if d.partition not in refused], ids - refused.keys()
    if not drafts:
        return Published({}, refused)
    replaced = {
        feed.name: feed
        for key in ids & earlier.keys()
        if job.is_same_source(earlier[key].origins)
        for feed in earlier[key].feeds
    }
    for feed in (f for d in drafts for f in d.feeds) if refreshed is None else refreshed:
        keep_if_shrinking(job, replaced.get(feed.name), feed)
    expected = {Slot(d.partition, n): s.fingerprint for d in drafts for n, s in d.shares.items()}
    write = LiveWrite(job, claim.scratch, ids, judged, expected)
    intent = job.receipts.announce(Intent(receipts=tuple(drafts)))
    try:
        ours = write.attach() if adding else write.swap(claim)
    except BusyError:
        job.receipts.withdraw([intent])
        raise
    if not adding:
        drafts = [_noting_replaced(d, write.before, earlier.get(d.partition)) for d in drafts]
    record(job, drafts, ours)
    job.receipts.withdraw([intent])
    return Published(ours, refused)


def record(job: TableJob, drafts: Sequence[Receipt], live: Mapping[Slot, SlotState]) -> None:
    states = slots_by_partition(live)
    for draft in drafts:
        shares = dict(draft.shares)
        for slot, state in states[draft.partition].items():
            share = shares.get(slot.shard, Share(fingerprint=Fingerprint()))
            shares[slot.shard] = replace(
                share, blocks=state.blocks, rows=state.rows, version=state.version
            )
        job.receipts.write(replace(draft, shares=shares))


def _noting_replaced(
    draft: Receipt, live: Mapping[Slot, SlotState], earlier: Receipt | None
) -> Receipt:
    shares = dict(draft.shares)
    for shard, share in draft.shares.items():
        state = live.get(Slot(draft.partition, shard))
        if state and state.blocks:
            before = earlier.shares.get(shard) if earlier else None
            lowest, rows = (before.replaced if before else None) or (state.blocks[0], 0)
            shares[shard] = replace(
                share, replaced=(min(lowest, state.blocks[0]), rows + state.rows)
            )
    return replace(draft, shares=shares)


def discard_superseded(
    job: TableJob, manifests: Collection[Manifest], sparing: Iterable[Feed] = ()
) -> None:
    spared = {layer.attempt for manifest in manifests for layer in manifest.layers}
    spared |= {attempt for feed in sparing for attempt in (feed.attempt, feed.base)}
    for table in {manifest.table for manifest in manifests}:
        attempts = {m.partition: m.attempt for m in manifests if m.table == table}
        job.exports(table).discard_before(attempts, spared)
