"""Checksums that serve as versions, for a table that can change with no trace in the binlog."""

from migration_assets.clickhouse.sql_text import is_self_contained
from migration_assets.model.checksum import Checksum
from migration_assets.model.errors import CancelledError, MigrationError, TransientError
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.columns import MySqlColumn
from migration_assets.sources.mysql.connection import Server
from migration_assets.sources.mysql.quoting import identifier
from migration_assets.sources.mysql.reading import sum_by_partition


def poll(server: Server, layout: Layout) -> dict[str, Checksum] | None:
    """Returns the checksum of each partition that has rows, or None if the server refuses."""
    where = layout.entry.where or "TRUE"
    if not is_self_contained(where):
        return None
    rows = f"FROM {identifier(*layout.name)} WHERE ({where}\n)"
    try:
        with server.session(layout.table.time_zone) as session:
            return sum_by_partition(session, layout.partitioning, polled_columns(layout), rows)
    except (CancelledError, TransientError):
        raise
    except MigrationError:
        return None  # Loading this one table then fails, and says why.


def polled_columns(layout: Layout) -> list[MySqlColumn]:
    """In the order in which an export hashes them."""
    return sorted(layout.copied, key=lambda c: layout.entry.rename.get(c.name, c.name))


def checksum_text(checksum: Checksum) -> str:
    return f"/{checksum.rows}/{checksum.hash_sum}"
