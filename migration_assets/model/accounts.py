"""What the receipts say became of one source partition's rows."""

from collections.abc import Mapping
from dataclasses import replace

from migration_assets.model.fingerprint import Fingerprint, total
from migration_assets.model.manifest import Manifest
from migration_assets.model.plan import TablePlan
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.model.shaping import SetAside, ShapedExport

# The target partition, for receipts' sake, of an export whose rows were all rejected.
NOWHERE = "nowhere"


def is_current(plan: TablePlan, feed: Feed) -> bool:
    """Whether the plan would make of the feed's export what was made of it then."""
    has_same_rules = not feed.rejected or feed.rejected.rules == plan.rejection_rules
    return feed.shaping == plan.shaping_key and has_same_rules


def as_loaded(plan: TablePlan, feed: Feed, export: Manifest) -> Manifest:
    """The feed's export, with the rows that it gave then. Its expressions must be the plan's."""
    if not plan.shaping:
        return export
    shaped = ShapedExport.of(export, plan.shaping).with_rows(feed.written)
    return replace(shaped, rejected=feed.rejected, displaced=feed.displaced)


def set_aside_of(feed: Feed, receipts: Mapping[str, Receipt]) -> tuple[SetAside, ...]:
    """Conflicts between partitions that are published together belong to all of them."""
    shared = (receipts[key].displaced for key in feed.targets if key in receipts)
    return tuple(filter(None, (feed.rejected, *feed.displaced, *shared)))


def lost_to_conflicts(feed: Feed, receipts: Mapping[str, Receipt]) -> Fingerprint:
    """Of the target partitions that it feeds alone, where the rows can only have been its own."""
    own = (receipts[key] for key in feed.targets if key in receipts)
    return total(r.displaced.fingerprint for r in own if r.displaced and len(r.feeds) == 1)
