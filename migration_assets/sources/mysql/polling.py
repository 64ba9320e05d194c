"""Versions for a table that the binlog does not cover, from columns that show some changes."""

import secrets
from collections import defaultdict

from migration_assets.model.hashing import short_hash
from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.columns import Form, MySqlColumn
from migration_assets.sources.mysql.connection import Row, Server
from migration_assets.sources.mysql.quoting import identifier


def poll(server: Server, layout: Layout) -> dict[str, tuple[int, str]]:
    """Rows and version by partition. Sums, unlike maxima, notice a commit that comes late."""
    cut, stamp = layout.partitioning, _stamp(layout)
    figures = ["COUNT(*)", "0"]
    if stamp and stamp.form is Form.DATE:
        # A second update within the stamp's last tick would leave it as it is.
        recent = "BETWEEN NOW() - INTERVAL 1 SECOND AND NOW() + INTERVAL 1 SECOND"
        figures[1] = f"MAX({identifier(stamp.name)} {recent})"
    figures += [f"SUM(CRC32({identifier(c.name)}))" for c in (stamp, _counter(layout)) if c]
    groups: dict[str, list[Row]] = defaultdict(list)
    sql = f"SELECT {cut.group}, {', '.join(figures)} FROM {identifier(*layout.name)} GROUP BY 1"
    for group, *row in server.rows(sql):
        groups[cut.id_of_group(group)].append(tuple(row))
    return {
        key: (
            sum(row[0] for row in rows),
            secrets.token_hex(8)
            if any(row[1] for row in rows)
            else short_hash(sorted(map(str, rows))),
        )
        for key, rows in groups.items()
    }


def blind_spots(layout: Layout) -> str:
    if stamp := _stamp(layout):
        signs, missed = f"{stamp.name} and row counts", f"an update that leaves {stamp.name} alone"
    elif counter := _counter(layout):
        signs, missed = f"{counter.name} and row counts", "every update"
    else:
        signs, missed = "row counts", "every update, and a delete that an insert makes up for"
    return (
        f"Instead, each look scans the table for its {signs}. That misses {missed}, until `run` "
        "or refresh.verify_cron compares checksums."
    )


def _stamp(layout: Layout) -> MySqlColumn | None:
    if layout.entry.updated_at:
        return layout.table.column(layout.entry.updated_at)
    return next((c for c in layout.table.columns if "on update" in c.extra.lower()), None)


def _counter(layout: Layout) -> MySqlColumn | None:
    return next((c for c in layout.table.columns if "auto_increment" in c.extra), None)
