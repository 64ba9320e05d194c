"""Finds the target's materialized views that do not fit the migration.

Publishing a partition fires no view, so a view's rows stay right only if they are copied too.
"""

from collections.abc import Collection, Iterator

from migration_assets.clickhouse.object_mentions import Role, mentions
from migration_assets.clickhouse.object_text import split_statement
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Notice
from migration_assets.model.plan import TablePlan
from migration_assets.model.table import Table, TableName
from migration_assets.targets.objects import ObjectHost
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.discovery import discover
from migration_assets.transfer.planning.planner import target_name


def whole_catalogue(migration: Migration, catalogue: Catalogue) -> Catalogue:
    if catalogue.is_complete:
        return catalogue
    return migration.retrying(lambda: discover(migration.settings, migration.source, strict=False))


def stale_views(
    migration: Migration, host: ObjectHost, catalogue: Catalogue, plans: Collection[TablePlan]
) -> list[Notice]:
    fed = {name: plan.name for plan in plans for name in (plan.target.name, plan.target.stored_in)}
    routes = []
    for view, trigger, destination in _views(host) if fed else ():
        if trigger and trigger in fed and destination not in fed:
            routes.append((fed[trigger], view, destination))
    migrated = _migrated(migration, whole_catalogue(migration, catalogue)) if routes else set()
    return [
        Notice(
            table,
            f"The target's materialized view {view} will go stale: migrated rows do not fire it, "
            f"and the rows of {destination} are not migrated. Migrate or rebuild them.",
        )
        for table, view, destination in routes
        if destination not in migrated
    ]


def extra_views(
    migration: Migration, host: ObjectHost, catalogue: Catalogue, plans: Collection[TablePlan]
) -> dict[TableName, TableName]:
    """Maps each view that only the target has, and that writes to these tables, to its table."""
    settings = migration.settings
    fed = {name for plan in plans for name in (plan.target.name, plan.target.stored_in)}
    known = set(map(settings.target_of, catalogue.names))

    def is_excluded(view: TableName) -> bool:
        return any(e.pattern.matches(view) for e in settings.tables) and not settings.entry_for(
            view
        )

    return {
        view: destination
        for view, _, destination in (_views(host) if fed else ())
        if destination in fed and view not in known and not is_excluded(view)
    }


def _views(host: ObjectHost) -> Iterator[tuple[TableName, TableName | None, TableName]]:
    """Yields each materialized view, the table that fires it if any, and the one that it fills."""
    for view, statement in host.materialized_views().items():
        body = split_statement(statement)[1]
        named = {role: name for name, role in mentions(body, view.database, is_triggered=True)}
        trigger = None if body.startswith("REFRESH ") else named.get(Role.TRIGGER)
        yield view, trigger, named.get(Role.WRITES, view)


def _migrated(migration: Migration, catalogue: Catalogue) -> set[TableName]:
    names = {target_name(migration, table) for table in catalogue.tables.values()}
    tables = migration.target.describe(names).values()
    local = {table.stored_in for table in tables if isinstance(table, Table)}
    rowless = catalogue.objects.keys() - catalogue.tables.keys()
    return names | local | set(map(migration.settings.target_of, rowless))
