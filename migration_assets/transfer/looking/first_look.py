"""What a source holds, and whether it can move, before any file has been written."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from migration_assets.model.errors import MigrationError
from migration_assets.model.partition import Partition
from migration_assets.model.table import TableName
from migration_assets.transfer.looking.preview import Preview, preview
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.planning.discovery import discover, matching_names
from migration_assets.transfer.planning.survey import Record
from migration_assets.transfer.scope import Scope


@dataclass(frozen=True)
class FirstLook:
    names: list[TableName]
    # The plan, or what is wrong beyond the source.
    plan: Preview | MigrationError


class _NothingYet:
    def records(self, tables: Collection[TableName]) -> dict[TableName, dict[str, Record]]:
        return {table: {} for table in tables}

    def exports(self, table: TableName) -> dict[str, str]:
        return {}

    def register(self, table: TableName, partitions: Iterable[Partition]) -> None:
        pass


def look_around(migration: Migration, *, strict: bool) -> FirstLook:
    """Raises only if the source cannot be listed."""
    names = matching_names(migration.settings, migration.source, strict=strict)
    if not names:
        raise MigrationError("The source shows its user no table. Check the user's SELECT grant.")
    try:
        migration.precheck()
        catalogue = discover(migration.settings, migration.source)
        scope = Scope(frozenset(catalogue.names))
        return FirstLook(names, preview(migration, catalogue, scope, _NothingYet()))
    except MigrationError as error:
        return FirstLook(names, error)
