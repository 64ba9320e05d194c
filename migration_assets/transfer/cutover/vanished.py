"""Finds tables that were loaded and that the source no longer shows."""

from collections.abc import Iterator, Sequence

from migration_assets.model.plan import Mode
from migration_assets.model.preflight import Check, Obstacle
from migration_assets.model.table import Table, TableName
from migration_assets.staging.bucket import Bucket
from migration_assets.staging.keys import folder
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.cutover.readiness import Look
from migration_assets.transfer.cutover.receipt_keys import RECEIPT_KEY, read_feeds
from migration_assets.transfer.cutover.sealed import Seals
from migration_assets.transfer.planning.planner import VIEW_STORAGE_SUFFIX, target_name
from migration_assets.transfer.scope import choose_tables


def vanished_tables(patterns: Sequence[str], look: Look) -> Iterator[Obstacle]:
    """Goes by the receipts, so that it also works after Dagster's state was lost."""
    migration, bucket = look.migration, look.migration.bucket
    settings, present = migration.settings, set(look.catalogue.names)
    roots = set(bucket.folders("receipts/")) - _roots_in_use(look)
    roots |= {Receipts(bucket, p.target).root for p in look.plans if p.mode is Mode.APPEND}
    gone = {
        (name, root)
        for root in roots
        for name in _loaded_into(bucket, root) - present
        if settings.entry_for(name)
    }
    if not gone:
        return
    chosen = choose_tables(settings, [*present, *(name for name, _ in gone)], patterns)
    # A table may be dropped on the source once it has been cut over.
    chosen -= {t.source for seal in Seals(migration).all if seal.is_confirmed for t in seal.tables}
    for name, root in sorted(gone):
        target = settings.target_of(name)
        of_view = TableName(target.database, target.table + VIEW_STORAGE_SUFFIX)
        found = migration.target.describe([target, of_view]).values()
        kept = [t for t in found if isinstance(t, Table) and Receipts(bucket, t).root == root]
        if kept and name in chosen:
            yield Check.VANISHED_TABLE.obstacle(
                name,
                f"It was loaded into {kept[0].name}, and the source no longer shows it, so it "
                "cannot be compared. It may be detached, dropped, renamed or hidden from our user.",
                "Bring it back on the source. If it is meant to be gone, drop it on the target or "
                "list it in `exclude`.",
            )


def _roots_in_use(look: Look) -> set[str]:
    """Returns the receipts' folders of the tables that the source still feeds."""
    migration = look.migration
    tables = [state.plan.target for state in look.found.targets]
    others = {target_name(migration, table) for table in look.catalogue.tables.values()}
    others -= {table.name for table in tables}
    tables += [t for t in migration.target.describe(others).values() if isinstance(t, Table)]
    by_name = {folder("receipts", str(table.stored_in)) for table in tables}
    return by_name | {Receipts(migration.bucket, table).root for table in tables}


def _loaded_into(bucket: Bucket, root: str) -> set[TableName]:
    """Reads one receipt, and one record of each table that was appended."""
    samples = {}
    for file in bucket.files(root):
        if (match := RECEIPT_KEY.fullmatch(file.key)) and match["kind"] in (
            "published",
            "appended",
        ):
            samples[tuple(file.key.removeprefix(root).split("/")[:-1][:3])] = match
    return {feed.table for match in samples.values() for feed in read_feeds(bucket, match)}
