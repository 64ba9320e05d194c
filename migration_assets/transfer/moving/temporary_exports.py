"""Exports that are only read, and that no record names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from migration_assets.model.errors import MigrationError
from migration_assets.model.manifest import Manifest
from migration_assets.model.plan import TablePlan
from migration_assets.sources.base import ExportOrder
from migration_assets.staging.exports import Exports
from migration_assets.staging.keys import new_attempt
from migration_assets.transfer.job import Feeder
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.moving.exporting import manifest_of

TEMPORARY_ROOT = "diffs"


@contextmanager
def temporary_exports(
    migration: Migration, plan: TablePlan, feeders: Sequence[Feeder]
) -> Iterator[list[Manifest]]:
    """Fresh exports of this plan's feeders, deleted on exit. Empty ones are left out."""
    exports, attempt = Exports(migration.bucket, plan.name, TEMPORARY_ROOT), new_attempt()
    orders = {
        p.id: ExportOrder(p, plan.row_route, exports.prefix(p.id, attempt))
        for p in (feeder.partition for feeder in feeders if feeder.plan is plan)
    }
    try:
        ordered = list(orders.values())
        snapshots = migration.source.export(plan, ordered, cautious=False) if orders else {}
        files, manifests = exports.listing(orders), []
        for key, snapshot in snapshots.items():
            if isinstance(snapshot, MigrationError):
                raise snapshot
            if snapshot.fingerprint.rows:
                written = tuple(files.get(orders[key].prefix, ()))
                feeder = Feeder(plan, orders[key].partition)
                manifests.append(manifest_of(feeder, snapshot, attempt, written))
        yield manifests
    finally:
        files = exports.listing(orders)
        migration.bucket.delete(f.key for o in orders.values() for f in files.get(o.prefix, ()))
