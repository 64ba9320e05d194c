"""Finds XA transactions that are prepared: their writes are promised, but no read shows them."""

from collections.abc import Mapping

from migration_assets.model.cutover import Check, Finding
from migration_assets.model.errors import AccessError
from migration_assets.model.table import TableName
from migration_assets.sources.mysql.connection import Server

_CHECK = Check.PREPARED_TRANSACTION


def check_prepared(
    server: Server, logged: Mapping[TableName, Mapping[str, list[str]]]
) -> list[Finding]:
    """Returns an obstacle for each prepared transaction that may write to one of the tables.

    `logged` has, for each table, the partitions that the binlog shows each transaction to change.
    """
    try:
        xids = _prepared_xids(server)
    except AccessError:
        grant = server.grant("XA_RECOVER_ADMIN")
        if not any(changed for by_xid in logged.values() for changed in by_xid.values()):
            return [_CHECK.not_made(f"source {server.settings.address}", grant)]
        message = "The binlog shows an XA transaction that is prepared, and not yet committed."
        remedy = f"Let it commit or roll back. To see its ID, run on the source: {grant}"
        return [_CHECK.obstacle("source", message, remedy)]
    return [
        _CHECK.obstacle(
            "source",
            f"The XA transaction {xid} is prepared. Its writes appear only when it commits.",
            f"Let its transaction manager finish it, or run XA COMMIT {xid} or XA ROLLBACK {xid} "
            "on the source.",
            item=xid,
        )
        for xid in xids
        if any(by_xid.get(xid.lower()) != [] for by_xid in logged.values())
    ]


def _prepared_xids(server: Server) -> list[str]:
    """Returns each ID as the binlog spells it, which XA COMMIT also takes."""
    xids = []
    for format_id, length, _, data in server.rows(
        "XA RECOVER" if server.is_mariadb else "XA RECOVER CONVERT XID"
    ):
        digits = data.hex() if server.is_mariadb else data.removeprefix("0x").lower()
        xids.append(f"X'{digits[: 2 * length]}',X'{digits[2 * length :]}',{format_id}")
    return sorted(xids)
