"""Comparisons for tables whose rows are not written as they were exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from migration_assets.model.accounts import as_loaded, is_current, lost_to_conflicts, set_aside_of
from migration_assets.model.fingerprint import EMPTY, Fingerprint, by_partition
from migration_assets.model.outcome import Comparison, Verified
from migration_assets.model.plan import TablePlan
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.exports import Exports
from migration_assets.targets.base import LiveTable
from migration_assets.targets.shaper import Shaper


def accounted(
    verified: Verified, feeds: Sequence[Feed], receipts: Mapping[str, Receipt]
) -> Verified:
    """Completes a verdict that was reached by way of the receipts."""
    if verified.verdict != "equal" or not feeds:
        return verified
    if not all(is_current(verified.plan, feed) for feed in feeds):
        comparison = Comparison(verified.comparison.expected, EMPTY)
        return replace(verified, comparison=comparison, verdict="settings changed")
    loaded = feeds[0].written - lost_to_conflicts(feeds[0], receipts)
    return replace(
        verified, comparison=Comparison(loaded, loaded), set_aside=set_aside_of(feeds[0], receipts)
    )


@dataclass(frozen=True)
class Expiry:
    """A receipt cannot say which rows have expired since, but the exports that it names can."""

    shaper: Shaper
    live: LiveTable
    bucket: Bucket
    plans: Sequence[TablePlan]
    instant: int

    def explained(self, receipts: Mapping[str, Receipt]) -> set[str]:
        """The partitions that hold just what the TTL leaves of their exports."""
        feeds = {feed for receipt in receipts.values() for feed in receipt.feeds}
        landings = {feed: self._landing(feed) for feed in feeds}
        fields = self.plans[0].written
        found = by_partition(self.live.fingerprints(fields, receipts, instant=self.instant))
        explained = set()
        for key, receipt in receipts.items():
            shares = [share for feed in receipt.feeds if (share := landings[feed]) is not None]
            expected = sum((share.get(key, EMPTY) for share in shares), EMPTY)
            if len(shares) == len(receipt.feeds) and expected == found.get(key, EMPTY):
                explained.add(key)
        return explained

    def _landing(self, feed: Feed) -> dict[str, Fingerprint] | None:
        plan = next((plan for plan in self.plans if plan.name == feed.table), self.plans[0])
        export = Exports(self.bucket, feed.table).intact(feed.partition, feed.attempt)
        if not export or not export.is_comparable or not is_current(plan, feed):
            return None
        if not export.rows_in_files:
            return {}
        return self.shaper.landing(plan, as_loaded(plan, feed, export), self.instant)
