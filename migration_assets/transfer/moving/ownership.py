"""Tells rows that this migration wrote from rows that others inserted."""

from collections.abc import Mapping
from functools import cached_property

from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import EMPTY
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.plan import Mode
from migration_assets.model.receipt import Receipt, Share
from migration_assets.transfer.job import TableJob


class ForeignRowsError(MigrationError):
    def __init__(self, job: TableJob, partition: str) -> None:
        super().__init__(
            f"Partition {partition} of {job.plan.target.name} holds rows that this migration did "
            "not write, so it was left as it is. Move them away, or set `mode: overwrite` to "
            "replace them, or `mode: append` to load beside them."
        )


class Ownership:
    """Make a new one under each claim."""

    def __init__(self, job: TableJob) -> None:
        self._job = job

    @cached_property
    def intended(self) -> list[Receipt]:
        """Swaps that a dead run announced, and may have made."""
        receipts = (r for intent in self._job.receipts.intents().values() for r in intent.receipts)
        return [receipt for receipt in receipts if self._job.is_same_source(receipt.origins)]

    def ours(self, receipt: Receipt | None) -> Receipt | None:
        return receipt if receipt and self._job.is_same_source(receipt.origins) else None

    def may_replace(self, slots: Mapping[Slot, SlotState], receipt: Receipt | None) -> bool:
        """For the live slots of one partition."""
        if self._job.plan.mode is Mode.OVERWRITE:
            return True
        receipt = self.ours(receipt)
        return all(
            _has_no_later_insert(state, receipt.shares.get(slot.shard) if receipt else None)
            or self._has_our_values(slot, receipt)
            for slot, state in slots.items()
        )

    def _has_our_values(self, slot: Slot, published: Receipt | None) -> bool:
        intended = [receipt for receipt in self.intended if receipt.partition == slot.partition]
        columns = {column.name for column in self._job.plan.target.stored_columns}
        old = published.shares.get(slot.shard) if published else None
        for receipt in [published, *intended] if published else intended:
            share = receipt.shares.get(slot.shard)
            if share and columns.issuperset(field.name for field in receipt.fields):
                found = self._job.live.fingerprints(receipt.fields, [slot.partition]).get(
                    slot, EMPTY
                )
                # A server that died inside a swap can come back with both sets of rows.
                is_doubled = (
                    old
                    and receipt is not published
                    and found == share.fingerprint + old.fingerprint
                )
                if found == share.fingerprint or is_doubled:
                    return True
        return False


def _has_no_later_insert(state: SlotState, share: Share | None) -> bool:
    """Edits leave the insert numbers alone. The lower bound catches numbers that began anew."""
    if not share or not share.blocks or not state.blocks:
        return False
    lowest, replaced_rows = share.replaced or (share.blocks[0], 0)
    has_come_back = lowest <= state.blocks[0] < share.blocks[0]
    if has_come_back:
        return state.blocks[1] == share.blocks[1] and state.rows <= share.rows + replaced_rows
    is_within = share.blocks[0] <= state.blocks[0] and state.blocks[1] <= share.blocks[1]
    return is_within and state.rows <= share.rows
