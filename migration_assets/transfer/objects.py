"""Views, dictionaries and other definitions, created once their data has arrived."""

from migration_assets.model.catalogue import Catalogue
from migration_assets.model.outcome import Notice, Outcome
from migration_assets.transfer.migration import Migration
from migration_assets.transfer.scope import Scope


def create_objects(migration: Migration, catalogue: Catalogue, scope: Scope) -> list[Outcome]:
    return [Notice(name, "Not migrated.") for name in catalogue.objects if name in scope.tables]
