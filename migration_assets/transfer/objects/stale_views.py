"""Publishing a partition fires no view, so a view's rows stay right only if they are copied too."""

from collections.abc import Collection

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
    for view, statement in host.materialized_views().items() if fed else ():
        body = split_statement(statement)[1]
        named = {role: name for name, role in mentions(body, view.database, is_triggered=True)}
        trigger, destination = named.get(Role.TRIGGER), named.get(Role.WRITES, view)
        is_fired = not body.startswith("REFRESH ")
        if trigger and trigger in fed and destination not in fed and is_fired:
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


def _migrated(migration: Migration, catalogue: Catalogue) -> set[TableName]:
    names = {target_name(migration, table) for table in catalogue.tables.values()}
    tables = migration.target.describe(names).values()
    local = {table.stored_in for table in tables if isinstance(table, Table)}
    rowless = catalogue.objects.keys() - catalogue.tables.keys()
    return names | local | set(map(migration.settings.target_of, rowless))
