"""Writes checked rows to the live table, and reads them back. Every loader writes through here.

A write is proved by the hashes of its parts. Where there are none, or they prove nothing, the
partition is scanned. A write that cannot be proved raises, so that nothing records it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from migration_assets.model.errors import (
    CancelledError,
    MigrationError,
    ReadBackError,
    TransientError,
)
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.outcome import Comparison, Failed
from migration_assets.model.partition import WHOLE_TABLE, Slot, SlotState
from migration_assets.model.parts import PartChange
from migration_assets.model.plan import Mode
from migration_assets.targets.base import Claim, Parcel, Scratch
from migration_assets.transfer.job import TableJob
from migration_assets.transfer.moving.target_columns import target_only_columns

Slots = Mapping[Slot, SlotState]


class BusyError(TransientError):
    """Others have written to a partition since it was judged. Nothing of ours was written."""

    def __init__(self, job: TableJob) -> None:
        super().__init__(f"Others keep inserting into {job.plan.target.name}, or updating it.")


class LiveWrite:
    """One write of a scratch table's partitions.

    `judged` is the live table as the loader found that it may change it. `expected` is what each
    slot is to hold afterwards, or None for just what the scratch table holds.
    """

    def __init__(
        self,
        job: TableJob,
        scratch: Scratch,
        ids: Collection[str],
        judged: Slots,
        expected: Mapping[Slot, Fingerprint] | None,
    ) -> None:
        self._job, self._scratch, self._ids, self._expected = job, scratch, ids, expected
        self._judged = {slot: state for slot, state in judged.items() if slot.partition in ids}
        self._staged = scratch.slots(ids)
        # The live slots just before the write.
        self.before: Slots = {}

    def swap(self, claim: Claim) -> Slots:
        """Replaces the partitions. Returns the live slots that hold our rows and no others."""
        job, backup = self._job, self._back_up(claim)
        watch = self._last_look()
        try:
            self._scratch.publish(self._staged, self.before)
        except MigrationError:
            with suppress(MigrationError):  # It may have been carried out all the same.
                self._report_lost_inserts(watch.changes())
            raise
        changes = watch.changes()
        self._report_lost_inserts(changes)
        live = job.live.slots(self._ids)
        if not job.plan.target.engine.has_parts:
            self._check_exchange(live)
        elif unproved := watch.unproved(changes, replacing=True):
            try:
                self._scan(unproved)
            except TransientError:
                if backup and not any(change.has_other_rows for change in changes.values()):
                    self._put_back(backup(), unproved, live)
                raise
        return _holding_no_more(live, self._staged)

    def attach(self) -> Slots:
        """Adds a batch of changed rows. Returns the live slots that others did not add to."""
        job, watch = self._job, self._last_look()
        job.migration.target.patcher().attach(job.plan, self._scratch, self._staged)
        unproved = watch.unproved(watch.changes(), replacing=False)
        live = job.live.slots(self._ids)
        self._scan(unproved)
        return _holding_no_more(live, self._staged, self.before)

    def _back_up(self, claim: Claim) -> Callable[[], Scratch] | None:
        """Links the live parts into a spare table. Returns a way to that table, if there is one."""
        if not self._job.live.publisher().has_part_hashes:
            return None
        if not self._judged:
            return claim.another_scratch
        spare = claim.another_scratch()
        try:
            spare.link_live(self._judged)
        except (CancelledError, TransientError):
            raise
        except MigrationError:
            return None  # The server links no parts that await a patch. They can be loaded again.
        return lambda: spare

    def _put_back(self, backup: Scratch, ids: Collection[str], live: Slots) -> None:
        held = backup.slots(ids)
        if held.keys() >= {slot for slot in self.before if slot.partition in ids}:
            backup.publish(held, {s: state for s, state in live.items() if s.partition in ids})

    def _last_look(self) -> "_PartWatch":
        # In this order, an insert shows either in the slots or as a part that was not listed.
        watch = _PartWatch(self._job, self._ids, self._scratch, self._staged)
        self.before = self._job.live.slots(self._ids)
        # An update does no harm, unless it fills a column that the write would blank.
        minds_updates = bool(target_only_columns(self._job))
        for slot, now in self.before.items():
            then = self._judged.get(slot)
            if _has_gained_rows(now, then) or (minds_updates and now != then):
                raise BusyError(self._job)
        return watch

    def _check_exchange(self, live: Slots) -> None:
        """A table without parts was exchanged whole, so the scratch table now has its old rows."""
        old = self._scratch.slots()
        is_busy = any(_has_gained_rows(now, self.before.get(slot)) for slot, now in old.items())
        try:
            self._scan(self._ids)
        except ReadBackError:
            if len(_holding_no_more(live, self._staged)) == len(live):
                self._exchange_back(old, live)
            elif is_busy:  # Others have inserted into both tables.
                self._report_lost(WHOLE_TABLE)
            raise
        if is_busy:
            self._exchange_back(old, live)
            raise BusyError(self._job)

    def _exchange_back(self, old: Slots, live: Slots) -> None:
        self._scratch.publish(old, live)
        if any(_has_gained_rows(now, live.get(s)) for s, now in self._scratch.slots().items()):
            self._report_lost(WHOLE_TABLE)

    def _report_lost_inserts(self, changes: Mapping[Slot, PartChange]) -> None:
        for slot, change in changes.items():
            if parts := change.lost_inserts:
                names = ", ".join(part.name for part in parts)
                self._report_lost(slot.partition, f" They were in the part {names}.")

    def _report_lost(self, partition: str, where: str = "") -> None:
        """Fails the run at once. A retry would find the partition equal, and hide the loss."""
        plan = self._job.plan
        if plan.mode is not Mode.OVERWRITE:
            message = (
                f"Somebody inserted rows into partition {partition} of {plan.target.name} in the "
                f"instant before it was replaced, and those rows are lost.{where} Insert them "
                "again, and keep other writers off this table until the cutover."
            )
            self._job.report(Failed(plan.name, (), message))

    def _scan(self, ids: Collection[str]) -> None:
        """Raises unless these live partitions hold the expected rows."""
        if not ids:
            return
        job, expected = self._job, self._expected
        instant = job.instant() if job.plan.target.has_ttl else None
        if expected is None or instant:
            expected = self._scratch.fingerprints(job.plan.written, settled=True, instant=instant)
        found = job.live.fingerprints(job.plan.written, ids, instant=instant)
        for slot in sorted({*expected, *found}):
            comparison = Comparison(expected.get(slot, EMPTY), found.get(slot, EMPTY))
            if slot.partition in ids and not comparison.equal:
                raise ReadBackError(
                    f"Partition {slot.partition} of {job.plan.target.name} did not read back as "
                    f"it was written: {comparison}. {job.live.publisher().read_back_remedy}"
                )


def deliver(job: TableJob, parcel: Parcel, slots: Slots, skipping: Collection[Slot]) -> bool:
    """Appends a parcel's rows. Returns whether their parts prove it; if not, the caller scans."""
    staged = {slot: state for slot, state in slots.items() if slot not in skipping}
    ids = {slot.partition for slot in staged}
    watch = _PartWatch(job, ids, parcel, staged)
    parcel.deliver(skipping)
    return not watch.unproved(watch.changes(), replacing=False)


class _PartWatch:
    """Lists the parts of both tables ahead of a write, to compare the live table's afterwards."""

    def __init__(
        self, job: TableJob, ids: Collection[str], table: Scratch | Parcel, slots: Slots
    ) -> None:
        self._publisher, self._ids, self._slots = job.live.publisher(), ids, slots
        self._before, self._staged = self._publisher.parts(ids, table)

    def changes(self) -> dict[Slot, PartChange]:
        after, _ = self._publisher.parts(self._ids)
        return {
            slot: PartChange(
                *(parts.get(slot, []) for parts in (self._staged, self._before, after))
            )
            for slot in {*self._slots, *self._staged, *self._before, *after}
        }

    def unproved(self, changes: Mapping[Slot, PartChange], *, replacing: bool) -> set[str]:
        """Returns the partitions whose parts do not prove the write."""
        if not self._publisher.has_part_hashes:
            return set(self._ids)
        return {
            slot.partition
            for slot, change in changes.items()
            if change.staged_rows != (self._slots[slot].rows if slot in self._slots else 0)
            or not change.has_arrived
            or (replacing and not change.has_replaced)
        }


def _has_gained_rows(now: SlotState, before: SlotState | None) -> bool:
    if before is None:
        return True
    return (
        now.blocks[1] > before.blocks[1] if now.blocks and before.blocks else now.rows > before.rows
    )


def _holding_no_more(live: Slots, *written: Slots) -> dict[Slot, SlotState]:
    """An insert right after the write must not pass for ours."""
    most = Counter[Slot]()
    for slots in written:
        most.update({slot: state.rows for slot, state in slots.items()})
    return {slot: state for slot, state in live.items() if state.rows <= most[slot]}
