"""Learns from the binlog what became of tables that are gone: a lost grant hides one too."""

from collections.abc import Iterable

from migration_assets.model.cdc import Departure
from migration_assets.model.table import TableName
from migration_assets.sources.mysql.binlog import events
from migration_assets.sources.mysql.binlog.events import Kind
from migration_assets.sources.mysql.rows.definitions import definition_in, dropped_database


def departure_in(log: Iterable[bytes], table: TableName) -> Departure | None:
    """None if the log does not show that the name is free."""
    departure: Departure | None = None
    for event in log:
        if event[events.KIND_AT] not in (Kind.QUERY, Kind.COMPRESSED_QUERY):
            continue
        text = events.statement(event)
        found = definition_in(text, events.default_database(event))
        if dropped_database(text) == table.database:
            departure = departure or Departure(table)
        elif found and found.verb == "rename":
            for old, new in zip(found.tables[::2], found.tables[1::2], strict=True):
                if new == table:
                    departure = None
                elif old == (departure.renamed_to if departure else table):
                    departure = Departure(table, new)
        elif found and table in found.tables:
            departure = (departure or Departure(table)) if found.verb == "drop" else None
        elif found and found.verb == "drop" and departure and departure.renamed_to in found.tables:
            departure = Departure(table)
    return departure
