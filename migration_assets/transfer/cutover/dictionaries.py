"""Reloads the target's dictionaries, which may have read their tables before the last catch-up."""

from collections.abc import Iterator
from graphlib import TopologicalSorter

from migration_assets.clickhouse.object_mentions import mentions
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.errors import AccessError, MigrationError, TransientError
from migration_assets.model.preflight import Check, Obstacle
from migration_assets.model.table import TableName
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.objects.needs import expected_name, needs_of
from migration_assets.transfer.scope import Scope


def stale_dictionaries(
    migration: Migration, catalogue: Catalogue, scope: Scope, *, reloads: bool
) -> Iterator[Obstacle]:
    """Reports each that cannot be reloaded. Without `reloads`, it only tries the grant."""
    host = migration.target.objects()
    names = [expected_name(migration.settings, n) for n in _in_dependency_order(catalogue, scope)]
    loaded = host.loaded_dictionaries(names) if host and names else set()
    for name in filter(loaded.__contains__, names):
        try:
            if host:
                host.reload_dictionary(name, dry_run=not reloads)
        except TransientError:
            raise
        except MigrationError as error:
            remedy = (
                "Grant that, or reload it by hand during the write freeze and accept this obstacle."
                if isinstance(error, AccessError)
                else "Mend its source on the target, so that SYSTEM RELOAD DICTIONARY works."
            )
            message = f"This dictionary may hold old rows, and cannot be reloaded. {error}"
            yield Check.STALE_DICTIONARY.obstacle(name, message, remedy)


def _in_dependency_order(catalogue: Catalogue, scope: Scope) -> list[TableName]:
    """Lists the objects in scope and those that use a table in scope, each after what it reads."""
    reads = {
        name: {used for used, _ in mentions(found.body, name.database)} - {name}
        for name, found in catalogue.objects.items()
        # Only these are read through. What a materialized view writes is a table like any other.
        if found.engine in ("Dictionary", "View", "Merge")
    }
    tables = [table for name, table in catalogue.tables.items() if name in scope.tables]
    used = {name for table in tables for name in needs_of(table)}
    affected = {*scope.tables, *(table.stored_in for table in tables)}
    ordered = []
    for name in TopologicalSorter({**dict.fromkeys(used, ()), **reads}).static_order():
        if name in affected or not affected.isdisjoint(reads.get(name, ())):
            affected.add(name)
        if (name in affected and name in reads) or name in used:
            ordered.append(name)
    return ordered
