"""Compares values, and for a difference works out which side moved."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from migration_assets.clickhouse.digests import native
from migration_assets.clickhouse.digests.states import STATE_DIGESTS
from migration_assets.clickhouse.types import parse_type
from migration_assets.clickhouse.types.states import ignores_byte_order
from migration_assets.model.accounts import as_loaded, is_current
from migration_assets.model.errors import MigrationError
from migration_assets.model.fingerprint import EMPTY, Fingerprint, by_partition, total
from migration_assets.model.outcome import Comparison, Notice, Verified
from migration_assets.model.partition import Partition
from migration_assets.model.plan import TablePlan, ttl_instant
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.model.shaping import ShapedExport
from migration_assets.model.table import TableName
from migration_assets.sources.base import Source
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.exports import Exports
from migration_assets.staging.receipts import Receipts
from migration_assets.targets.base import LiveTable, Target
from migration_assets.verify.shaped import Expiry, accounted

Member = tuple[TablePlan, Partition]
_Name = tuple[TableName, str]


@dataclass(frozen=True)
class Comparer:
    """For one target table and the plans of all that feed it."""

    source: Source
    live: LiveTable
    bucket: Bucket
    plans: Sequence[TablePlan]
    target: Target

    def aligned(self, members: Sequence[Member]) -> list[Verified]:
        """For source partitions that land in the target partition of their own id."""
        instant, ids = ttl_instant(self.plans), {partition.id for _, partition in members}
        expected = self._on_source(members, None if self._is_shaped else instant)
        found = by_partition(self.live.fingerprints(self.plans[0].written, ids, instant=instant))
        verdicts = []
        for key in sorted(ids):
            group = [member for member in members if member[1].id == key]
            whole = Comparison(
                total(expected[plan.name, key] for plan, _ in group), found.get(key, EMPTY)
            )
            verdicts += self._judge(group, expected, whole, key)
        equal = [(v.plan, v.partition) for v in verdicts if v.verdict == "equal"]
        self._compare_states(equal, {partition.id for _, partition in equal}, instant)
        return verdicts

    def regrouped(self, members: Sequence[Member], *, is_partial: bool) -> list[Verified | Notice]:
        """For all the source partitions of a table that is partitioned its own way."""
        instant, ids = ttl_instant(self.plans), {slot.partition for slot in self.live.slots()}
        expected = self._on_source(members, None if self._is_shaped else instant)
        found = self.live.fingerprints(self.plans[0].written, ids, instant=instant)
        whole = Comparison(total(expected.values()), total(found.values()))
        outcomes: list[Verified | Notice] = [*self._judge(members, expected, whole, None)]
        if whole.equal:
            self._compare_states(members, ids, instant)
        if (self._is_shaped or not whole.equal) and not is_partial:
            receipts = self._receipts.read_for(None)
            names = {(plan.name, partition.id) for plan, partition in members}
            if extra := [
                k
                for k in ids
                if k not in receipts or any(f.name not in names for f in receipts[k].feeds)
            ]:
                message = (
                    f"Target partition {', '.join(sorted(extra)[:10])} holds rows that the source "
                    "does not."
                )
                outcomes.append(Notice(self.plans[0].name, message, is_difference=True))
        return outcomes

    def appended(self, plan: TablePlan, partition: Partition) -> Verified:
        """Other rows share the table, so the export stands in for ours: source, export, target."""
        now = self._on_source([(plan, partition)], None)[plan.name, partition.id]
        delivery = self._receipts.delivery(plan.name, partition.id)
        if delivery is None:
            return Verified(plan, partition, Comparison(now, EMPTY), "not loaded")
        feed = delivery.feed
        if not is_current(plan, feed):
            return Verified(plan, partition, Comparison(now, EMPTY), "settings changed")
        manifest = Exports(self.bucket, plan.name).intact(partition.id, feed.attempt)
        if manifest is None:
            raise MigrationError("The export of the appended rows is gone. `run` makes another.")
        manifest = as_loaded(plan, feed, manifest)
        if isinstance(manifest, ShapedExport):
            manifest = replace(manifest, displaced=self._receipts.displaced(plan, feed))
        present = Comparison(
            *self.live.rows_present(manifest, feed.targets, instant=ttl_instant(self.plans))
        )
        if not present.equal:
            return Verified(plan, partition, present, "copy is wrong")
        comparison = Comparison(now, feed.fingerprint)
        verified = Verified(
            plan, partition, comparison, "equal" if comparison.equal else "source moved on"
        )
        return accounted(verified, [feed], {})

    @property
    def _is_shaped(self) -> bool:
        """Then only the receipts connect the source's values with the target's."""
        return any(plan.shaping for plan in self.plans)

    @property
    def _receipts(self) -> Receipts:
        return Receipts(self.bucket, self.plans[0].target)

    def _on_source(
        self, members: Sequence[Member], instant: int | None
    ) -> dict[_Name, Fingerprint]:
        found: dict[_Name, Fingerprint] = {}
        for plan in self.plans:
            if ids := [partition.id for own, partition in members if own.name == plan.name]:
                fingerprints = self.source.fingerprints(plan, ids, instant=instant)
                found |= {(plan.name, key): fingerprints.get(key, EMPTY) for key in ids}
        return found

    def _compare_states(
        self, members: Sequence[Member], ids: Collection[str], instant: int | None
    ) -> None:
        """Raises if rows with equal checksums have aggregate states that read differently."""
        plan = self.plans[0]
        columns = [f.name for f in plan.written if ignores_byte_order(parse_type(f.type))]
        if not (members and columns) or plan.digest != native.SCHEME or self._is_shaped:
            return

        def agree(scheme: str) -> bool:
            plans = [replace(own, digest=scheme) for own in self.plans]
            expected = replace(self, plans=plans)._on_source(members, instant)
            found = self.target.open(plans[0]).fingerprints(plan.written, ids, instant=instant)
            return total(expected.values()) == total(found.values())

        if any(map(agree, STATE_DIGESTS)):
            return
        if not agree(native.SCHEME):
            raise MigrationError("It was written to while it was being compared. Try again.")
        raise MigrationError(
            f"The aggregate states in {', '.join(columns)} give other results on the target than "
            f"on the source. Copy them again with `run --reload --table {plan.name}`."
        )

    def _judge(
        self,
        members: Sequence[Member],
        expected: Mapping[_Name, Fingerprint],
        whole: Comparison,
        key: str | None,
    ) -> list[Verified]:
        if whole.equal and not self._is_shaped:
            shares = [expected[plan.name, partition.id] for plan, partition in members]
            return [
                Verified(*member, Comparison(own, own), "equal")
                for member, own in zip(members, shares, strict=True)
            ]
        receipts = self._receipts.read_for(key)
        altered = self._altered(receipts)
        feeds: dict[_Name, dict[str, Feed]] = defaultdict(dict)
        for receipt in receipts.values():
            for feed in receipt.feeds:
                feeds[feed.name][receipt.partition] = feed
        if ttl_instant(self.plans) and not self._is_shaped:
            expected = self._on_source(members, None)
        verdicts = []
        for plan, partition in members:
            name = plan.name, partition.id
            verdict = _trace(plan, partition, expected[name], feeds[name], altered)
            verdict = accounted(verdict, list(feeds[name].values()), receipts)
            if plan.one_to_one and not (plan.rows_may_combine and verdict.verdict == "equal"):
                has_rows = verdict.verdict == "not loaded" and whole.found.rows
                wrong = verdict.verdict == "equal" or has_rows
                verdict = Verified(
                    plan, partition, whole, "copy is wrong" if wrong else verdict.verdict
                )
            elif key and key not in receipts and whole.found.rows:
                verdict = Verified(plan, partition, Comparison(EMPTY, whole.found), "copy is wrong")
            verdicts.append(verdict)
        return verdicts

    def _altered(self, receipts: Mapping[str, Receipt]) -> dict[str, Comparison]:
        """Live partitions that no longer hold what was published."""
        found = by_partition(self.live.fingerprints(self.plans[0].written, receipts))
        comparisons = {
            k: Comparison(r.fingerprint, found.get(k, EMPTY)) for k, r in receipts.items()
        }
        altered = {
            key: comparison for key, comparison in comparisons.items() if not comparison.equal
        }
        if altered and self._is_shaped and (instant := ttl_instant(self.plans)):
            expiry = Expiry(self.target.shaper(), self.live, self.bucket, self.plans, instant)
            for key in expiry.explained({key: receipts[key] for key in altered}):
                del altered[key]
        return altered


def _trace(
    plan: TablePlan,
    partition: Partition,
    now: Fingerprint,
    feeds: Mapping[str, Feed],
    altered: Mapping[str, Comparison],
) -> Verified:
    """Follows the rows by their receipts: from the source to an export, and on to the target."""
    if not feeds:
        return Verified(
            plan, partition, Comparison(now, EMPTY), "equal" if now == EMPTY else "not loaded"
        )
    if any(feed.shaping != plan.shaping_key for feed in feeds.values()):
        return Verified(plan, partition, Comparison(now, EMPTY), "settings changed")
    has_moved = any(
        feed.source_version != plan.version_of(partition.version) for feed in feeds.values()
    )
    for key in feeds.keys() & altered.keys():
        # Expiry alters a partition too, so there the source's version decides.
        return Verified(
            plan,
            partition,
            altered[key],
            "source moved on" if plan.has_ttl and has_moved else "copy is wrong",
        )
    for feed in feeds.values():
        if feed.fingerprint != now:
            return Verified(plan, partition, Comparison(now, feed.fingerprint), "source moved on")
        if not feeds.keys() >= set(feed.targets):
            return Verified(plan, partition, Comparison(now, EMPTY), "not loaded")
    return Verified(plan, partition, Comparison(now, now), "equal")
