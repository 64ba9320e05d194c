"""Follows DROP TABLE and RENAME TABLE, for tables under `sync: rows` that choose to."""

from migration_assets.config.row_sync import Ddl
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Notice
from migration_assets.model.row_sync import Departure
from migration_assets.model.table import Table, TableName
from migration_assets.staging.receipts import Receipts
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.scope import Memory, Scope
from migration_assets.transfer.sealed import Seals
from migration_assets.transfer.survey import Record, survey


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
        if isinstance(table, Table) and _is_ours(migration, table, departure.table):
            migration.target.patcher().drop(table)
            fate = f"renamed to {departure.renamed_to}" if departure.renamed_to else "dropped"
            notices.append(Notice(departure.table, f"It was {fate}, so {name} has been dropped."))
        migration.source.change_log().dismiss(departure.table)
    return notices


def _is_chosen(
    migration: Migration, catalogue: Catalogue, memory: Memory, departure: Departure
) -> bool:
    """A renamed table is loaded under its new name before its old target goes."""
    entry, heir = migration.settings.entry_for(departure.table), departure.renamed_to
    if not entry or not entry.syncs_rows:
        return False
    if heir is None or heir not in catalogue.names:
        return Ddl.DROP_TABLE in entry.ddl
    if Ddl.RENAME_TABLE not in entry.ddl or entry.skipped_changes:
        return False
    found, records = survey(migration, catalogue, [heir]), memory.records([heir])[heir]
    is_created = any(not state.plan.statements for state in found.targets)
    return is_created and all(
        records.get(partition.key, Record()).passed for partition in found.partitions[heir].values()
    )


def _is_ours(migration: Migration, table: Table, source: TableName) -> bool:
    """Whether every partition with rows in it came from that table."""
    receipts = Receipts(migration.bucket, table)
    published = receipts.read_for(None)
    return receipts.written_columns() is not None and all(
        slot.partition in published
        and {feed.table for feed in published[slot.partition].feeds} == {source}
        for slot in migration.target.slots([table])[table.name]
    )
