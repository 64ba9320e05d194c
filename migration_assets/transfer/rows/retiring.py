"""Follows DROP TABLE and RENAME TABLE, for tables under `sync: rows` that choose to."""

from dataclasses import replace

from migration_assets.config.row_sync import Ddl
from migration_assets.config.tables import TableSettings
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import TablePlan
from migration_assets.model.row_sync import Departure
from migration_assets.model.table import Table, TableName
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.cutover.sealed import Seals
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.planner import Planner
from migration_assets.transfer.planning.survey import Record, Survey, slots_by_partition, survey
from migration_assets.transfer.rows.dropping import drop, finish_drop, has_additions
from migration_assets.transfer.scope import Memory, Scope


def due_departures(migration: Migration, catalogue: Catalogue, memory: Memory) -> list[Departure]:
    settings = migration.settings
    if not (settings.syncs_rows and catalogue.is_complete):
        return []
    in_use = {settings.target_of(name) for name in catalogue.names}
    return [
        departure
        for departure in migration.source.change_log().departures()
        if settings.target_of(departure.table) not in in_use
        and _is_chosen(migration, catalogue, memory, departure)
        and not Seals(migration).on_sources([departure.table])
    ]


def retire(
    migration: Migration, catalogue: Catalogue, scope: Scope, memory: Memory
) -> list[Notice]:
    notices, is_all = [], all(map(scope.is_whole, catalogue.names))
    for departure in due_departures(migration, catalogue, memory):
        if not (is_all or departure.table in scope.tables):
            continue
        name = migration.settings.target_of(departure.table)
        table = migration.target.describe([name]).get(name)
        fate = f"renamed to {departure.renamed_to}" if departure.renamed_to else "dropped"
        if isinstance(table, Table) and _is_ours(migration, table, departure.table):
            drop(migration, table)
            notices.append(Notice(departure.table, f"It was {fate}, so {name} has been dropped."))
        elif table:
            message = (
                f"It was {fate}, but {name} stays: it may hold rows or columns that are not ours."
            )
            notices.append(Notice(departure.table, message))
        else:
            finish_drop(migration, name)
        migration.source.change_log().dismiss(departure.table)
    return notices


def rename_targets(migration: Migration, found: Survey) -> list[Notice]:
    """Gives a renamed table its old target, where that fits. If any did, survey again."""
    plans = (state.plan for state in found.targets)
    new = {plan.name: plan for plan in plans if plan.source.syncs_rows and not plan.target.uuid}
    notices = []
    for departure in migration.source.change_log().departures() if new else ():
        old, plan = departure.table, new.pop(departure.renamed_to or departure.table, None)
        if plan and (table := _bequest(migration, old, plan)):
            # Until the table has its new name, each of these steps can be repeated.
            migration.source.change_log().bequeath(old, plan.name)
            receipts = Receipts(migration.bucket, table)
            for receipt in receipts.read_for(None).values():
                feeds = (replace(f, table=plan.name, attempt="", base="") for f in receipt.feeds)
                receipts.write(replace(receipt, feeds=tuple(feeds), position=""))
            migration.target.patcher().rename(table, plan.target.name)
            migration.source.change_log().dismiss(old)
            notices.append(
                Notice(old, f"It was renamed, so {table.name} is now {plan.target.name}.")
            )
    return notices


def _bequest(migration: Migration, old: TableName, heir: TablePlan) -> Table | None:
    """The old target, if the heir can carry on in it."""
    entry, name = migration.settings.entry_for(old), migration.settings.target_of(old)
    if not (entry and _follows_renames(entry)) or Seals(migration).on_sources([old]):
        return None
    table = migration.target.describe([name]).get(name)
    if not isinstance(table, Table) or not migration.target.patcher().can_rename(table):
        return None
    receipts = Receipts(migration.bucket, table)
    feeders = {feed.table for receipt in receipts.read_for(None).values() for feed in receipt.feeds}
    if not feeders or feeders - {old, heir.name} or heir.source.skipped_changes:
        return None
    try:
        Planner(migration).plan([heir.source], table)
    except TransientError:
        raise
    except MigrationError:
        return None
    return table


def _follows_renames(entry: TableSettings) -> bool:
    return entry.syncs_rows and Ddl.RENAME_TABLE in entry.ddl and not entry.skipped_changes


def _is_chosen(
    migration: Migration, catalogue: Catalogue, memory: Memory, departure: Departure
) -> bool:
    """A renamed table that could not keep its target is loaded anew before the old one goes."""
    entry, heir = migration.settings.entry_for(departure.table), departure.renamed_to
    if not entry or not entry.syncs_rows:
        return False
    if heir is None or heir not in catalogue.names:
        return Ddl.DROP_TABLE in entry.ddl
    if not _follows_renames(entry):
        return False
    found, records = survey(migration, catalogue, [heir]), memory.records([heir])[heir]
    is_created = any(not state.plan.statements for state in found.targets)
    return is_created and all(
        records.get(partition.key, Record()).passed for partition in found.partitions[heir].values()
    )


def _is_ours(migration: Migration, table: Table, source: TableName) -> bool:
    """Whether every partition is as we left it, with rows of that table alone."""
    receipts = Receipts(migration.bucket, table)
    published, live = receipts.read_for(None), migration.target.slots([table])[table.name]
    return not has_additions(migration, table) and all(
        key in published
        and published[key].describes(slots)
        and {feed.table for feed in published[key].feeds} == {source}
        for key, slots in slots_by_partition(live).items()
    )
