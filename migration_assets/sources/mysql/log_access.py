"""Whether the binlog tells of a table's changes, and how far a reader may trust it."""

import re
import time
from dataclasses import dataclass

from migration_assets.model.errors import AccessError
from migration_assets.model.hashing import short_hash
from migration_assets.sources.mysql.binlog.stream import LogReader, Position
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.connection import Server, Session
from migration_assets.sources.mysql.quoting import identifier
from migration_assets.sources.mysql.replication import looks_like_replica, read_channels

_LOGGED_ENGINES = ("innodb", "myisam", "aria", "memory", "rocksdb", "tokudb", "archive", "csv")
_SETTLING_SECONDS, _SETTLING_PAUSE = 1.0, 0.005
_ADVICE = {
    "binlog_format": ("ROW", "every write makes us compare every table"),
    "binlog_row_image": ("FULL", "a write may make us compare its whole table"),
    "binlog_row_value_options": ("", "a JSON update makes us compare its whole table"),
}


@dataclass(frozen=True)
class LogAccess:
    # Why the log is of no use, with the remedy. Empty if it is of use.
    obstacle: str = ""
    # The server's own filters.
    only: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    # The server's lock that a reader holds, if any.
    lock: str = ""

    @property
    def is_filtered(self) -> bool:
        """Filters judge DDL by its session's default database, whichever table it names."""
        return bool(self.only or self.ignored)

    def obstacle_for(self, layout: Layout) -> str:
        if self.obstacle:
            return self.obstacle
        for database, _ in (layout.name, *(cascade.parent for cascade in layout.cascades)):
            if database not in self.only if self.only else database in self.ignored:
                return f"binlog-do-db or binlog-ignore-db keeps {database} out of it. Change that."
        if layout.table.engine.lower() not in _LOGGED_ENGINES:
            return f"a table of the {layout.table.engine} engine can change without it."
        for cascade in layout.cascades:
            if not cascade.is_known:
                return (
                    f"changes cascade from {cascade.parent}, which our user cannot read. "
                    f"GRANT SELECT ON {identifier(*cascade.parent)} to it."
                )
        return ""


def check_access(server: Server, migration: str = "") -> LogAccess:
    """All who name the same migration share one binlog connection, by taking turns."""
    lock = migration and f"migration-assets/{short_hash(migration)}"
    if server.variables["log_bin"] != "ON":
        return LogAccess("it is off. Restart the server with --log-bin --binlog-format=ROW.")
    try:
        [(file, offset, only, ignored, *_)] = server.rows(_status_sql(server))
        with server.session() as session:
            list(LogReader(Position(file, offset), Position(file, offset)).read(session, lock))
        if _hides_replicated_changes(server):
            return LogAccess(
                "this replica leaves its primary's changes out of it. Restart it with "
                "--log-slave-updates, or read from the primary."
            )
    except AccessError:
        grant = server.grant("REPLICATION SLAVE, REPLICATION CLIENT")
        return LogAccess(f"our user may not read it. Run: {grant}")
    only, ignored = (tuple(filter(None, names.split(","))) for names in (only, ignored))
    return LogAccess("", only, ignored, lock)


def advice(server: Server) -> list[str]:
    """Settings that leave the refresh right, but slow."""
    return [
        f"With {name} = {server.variables[name]}, {cost}. Run: SET GLOBAL {name} = '{best}';"
        for name, (best, cost) in _ADVICE.items()
        if server.variables.get(name, best) != best
    ]


def visible_end(server: Server) -> tuple[Position, bool]:
    """The log's end, and whether all before it is proved to be visible to a new snapshot.

    A commit is logged first and shown later: much later, if it waits for a replica.
    """
    is_mariadb, status = server.is_mariadb, _status_sql(server)
    with server.session() as session:
        if is_mariadb:
            session.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT")
            found = session.named(r"SHOW STATUS LIKE 'binlog\_snapshot\_%'")
            session.rows("ROLLBACK")
            file, offset = found["binlog_snapshot_file"], found["binlog_snapshot_position"]
            return Position(file, int(offset)), True
        [(file, offset, *_)] = session.rows(status)
        return Position(file, offset), _commits_end(session)


def _commits_end(session: Session) -> bool:
    """A transaction owns its GTID, or counts as anonymous, from its logging until it is visible."""
    deadline, waiting = time.monotonic() + _SETTLING_SECONDS, _committing(session)
    while waiting and time.monotonic() < deadline:
        time.sleep(_SETTLING_PAUSE)
        waiting &= _committing(session)
    return not waiting


def _committing(session: Session) -> set[str]:
    owned = re.findall(r"\d+#\d+", session.value("SELECT @@global.gtid_owned"))
    anonymous = session.named("SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'")
    return {*owned, *(name for name, count in anonymous.items() if int(count))}


def _status_sql(server: Server) -> str:
    is_renamed = not server.is_mariadb and server.version >= (8, 2)
    return "SHOW BINARY LOG STATUS" if is_renamed else "SHOW MASTER STATUS"


def _hides_replicated_changes(server: Server) -> bool:
    variables = server.variables
    if variables.get("log_replica_updates", variables.get("log_slave_updates")) == "ON":
        return False
    if server.is_mariadb:  # Its SHOW SLAVE STATUS needs a further grant.
        return looks_like_replica(server) or variables.get("wsrep_on") == "ON"
    return bool(read_channels(server))
