"""Narrows a pattern to the tables of some engines."""

from migration_assets.config.settings import MigrationSettings
from migration_assets.model.catalogue import Catalogue
from migration_assets.model.table import Table, TableName


def of_other_engines(settings: MigrationSettings, catalogue: Catalogue) -> dict[TableName, str]:
    """What `engines` leaves out, with the reason. A table that an entry names always moves."""
    engines = {name: _engine(table) for name, table in catalogue.tables.items()}
    engines |= {name: found.engine for name, found in catalogue.objects.items()}
    return {
        name: f"its engine, {engine}, is not among `engines`: {', '.join(entry.engines)}"
        for name, engine in engines.items()
        if (entry := settings.entry_for(name))
        and entry.engines
        and not entry.pattern.exact_name
        and not any(wanted.lower() in engine.lower() for wanted in entry.engines)
    }


def _engine(table: Table) -> str:
    if table.cluster:
        return "Distributed"
    return f"Replicated{table.engine.name}" if table.engine.replicated else table.engine.name
