"""Finds which partitions hold rows."""

from collections import Counter

from migration_assets.model.partition import WHOLE_TABLE
from migration_assets.sources.mysql.connection import UTC_ZONE, Server, Session
from migration_assets.sources.mysql.partitioning import NO_VALUE, Partitioning
from migration_assets.sources.mysql.quoting import identifier
from migration_assets.sources.mysql.schema import MySqlTable

MAX_PARTITIONS = 10_000
# For a table that was accepted once: a listing that gave up would lose rows.
NO_LIMIT = 2**32


def is_indexed(table: MySqlTable, partitioning: Partitioning) -> bool:
    """Whether one partition can be read without scanning the others."""
    column = partitioning.column
    return column is None or (column.name in table.indexed and partitioning.has_ranges)


def list_partitions(
    server: Server, table: MySqlTable, cut: Partitioning, most: int = MAX_PARTITIONS
) -> dict[str, int]:
    """Returns estimated rows by id. Gives up once it has found over `most` partitions."""
    if cut.column is None:
        return {WHOLE_TABLE: table.rows}
    source = identifier(*table.name)
    zone = table.time_zone if cut.column.is_virtual else UTC_ZONE
    if is_indexed(table, cut) and cut.is_ranged:
        with server.session(zone) as session:
            ids = _hop(session, source, identifier(cut.column.name), cut, most)
        return dict.fromkeys(ids, table.rows // max(len(ids), 1))
    # A month has up to 32 groups.
    sql = f"SELECT {cut.group}, COUNT(*) FROM {source} GROUP BY 1 LIMIT {32 * most + 1}"
    rows: Counter[str] = Counter()
    for group, count in server.rows(sql, zone):
        rows[cut.id_of_group(group)] += count
    return dict(rows)


def _hop(session: Session, source: str, column: str, cut: Partitioning, most: int) -> set[str]:
    """One index look-up for each partition."""
    ids = {NO_VALUE for _ in session.rows(f"SELECT 1 FROM {source} WHERE {column} IS NULL LIMIT 1")}
    condition = "TRUE"
    while len(ids) <= most:
        first = f"SELECT {cut.group} FROM {source} WHERE {column} IS NOT NULL AND {condition}"
        found = session.rows(f"{first} ORDER BY {column} LIMIT 1")
        if not found:
            break
        ids.add(key := cut.id_of_group(found[0][0]))
        if not (start := cut.after(key)):
            break
        condition = f"{column} >= {start}"
    return ids
