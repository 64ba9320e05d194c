"""Swaps checked partitions in, with a receipt on either side of the swap."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.manifest import Manifest
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.receipt import Feed, Intent, Receipt, Share
from migration_assets.targets.base import Scratch
from migration_assets.transfer.job import TableJob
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


def publish(
    job: TableJob,
    scratch: Scratch,
    drafts: Sequence[Receipt],
    judged: Mapping[Slot, SlotState],
    earlier: Mapping[str, Receipt],
    *,
    adding: bool = False,
) -> dict[Slot, SlotState]:
    """Returns the new live slots. `judged` is what the caller found it may replace."""
    if not drafts:
        return {}
    ids = {draft.partition for draft in drafts}
    staged = scratch.slots(ids)
    intent = job.receipts.announce(Intent(receipts=tuple(drafts)))
    live = job.live.slots(ids)
    if any(_has_gained_rows(state, judged.get(slot)) for slot, state in live.items()):
        job.receipts.withdraw([intent])
        raise TransientError(f"Others keep inserting into {job.plan.target.name}.")
    most = Counter({slot: state.rows for slot, state in staged.items()})
    if adding:
        most.update({slot: state.rows for slot, state in live.items()})
        job.migration.target.patcher().attach(job.plan, scratch, staged)
    else:
        drafts = [_noting_replaced(draft, live, earlier.get(draft.partition)) for draft in drafts]
        scratch.publish(staged.keys() | live.keys())
    live = job.live.slots(ids)
    # An insert right after the swap must not pass for ours.
    ours = {s: state for s, state in live.items() if s in most and state.rows <= most[s]}
    record(job, drafts, ours)
    job.receipts.withdraw([intent])
    return ours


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


def _has_gained_rows(now: SlotState, before: SlotState | None) -> bool:
    if before is None:
        return True
    return (
        now.blocks[1] > before.blocks[1] if now.blocks and before.blocks else now.rows > before.rows
    )


def loses_most_rows(old: Feed, manifest: Manifest) -> bool:
    return manifest.fingerprint.rows * 2 < old.written.rows


def refuse_undoing_restore(old: Feed | None, manifest: Manifest) -> None:
    if old and old.restored and loses_most_rows(old, manifest):
        raise MigrationError(
            f"This partition was restored to {old.fingerprint.rows:,} rows, and the source still "
            f"has only {manifest.fingerprint.rows:,}. Repair the source, or accept the loss with "
            "`prune --partition`."
        )


def keep_if_shrinking(job: TableJob, key: str, old: Feed | None, manifest: Manifest) -> None:
    """Called ahead of the swap, after which nothing remembers the old export."""
    if old and old.attempt and loses_most_rows(old, manifest):
        job.exports(old.table).keep(old, key)


def discard_superseded(
    job: TableJob, manifests: Collection[Manifest], sparing: Iterable[Feed] = ()
) -> None:
    spared = {layer.attempt for manifest in manifests for layer in manifest.layers}
    spared |= {attempt for feed in sparing for attempt in (feed.attempt, feed.base)}
    for table in {manifest.table for manifest in manifests}:
        attempts = {m.partition: m.attempt for m in manifests if m.table == table}
        job.exports(table).discard_before(attempts, spared)
