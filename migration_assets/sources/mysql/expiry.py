"""Checksums of the rows that the target's TTL has yet to expire.

A TTL is in ClickHouse's SQL, so the worker's engine applies it. For each row, MySQL sends the
columns that the TTL reads and the hash of the whole row.
"""

from collections import defaultdict
from collections.abc import Collection

from migration_assets.clickhouse.digests.mysql import big_endian
from migration_assets.clickhouse.expiry import unexpired
from migration_assets.clickhouse.quoting import literal as clickhouse_literal
from migration_assets.clickhouse.sql_text import columns_in
from migration_assets.model.checksum import Checksum
from migration_assets.sources.engine import Engine
from migration_assets.sources.mysql import lines, row_hash
from migration_assets.sources.mysql.connection import Session
from migration_assets.sources.mysql.parsing import parsed, widest_row
from migration_assets.sources.mysql.quoting import literal
from migration_assets.sources.mysql.reading import Reading
from migration_assets.sources.mysql.wire import FILLER_COLUMN, LINE_END, read_lines


def unexpired_checksums(
    session: Session, reading: Reading, engine: Engine, ids: Collection[str], instant: int | None
) -> dict[str, Checksum]:
    """Returns the checksum of each partition that has rows left at that instant."""
    plan, cut = reading.plan, reading.layout.partitioning
    fields = {column.name: parsed(column) for column in reading.columns}
    values = {
        c.target_name: (
            f"CAST({fields[c.source_name].value}, {clickhouse_literal(c.type)})",
            c.type,
            c.type,
        )
        for c in plan.columns
    }
    is_kept = " AND ".join(unexpired(plan, values, instant).conditions)
    if not is_kept:
        return reading.checksums(session, ids)
    used = columns_in(is_kept, [field.name for field in fields.values()])
    columns = [c for c in reading.columns if fields[c.name].name in used] or reading.columns[:1]
    sent = [
        lines.line_sql(columns),
        f"IFNULL({cut.group}, '')",
        row_hash.hex_sql(lines.line_sql(reading.columns)),
    ]
    chunks = read_lines(
        session, f"SELECT CONCAT({lines.joined(sent)}, {literal(LINE_END)}) {reading.rows_sql(ids)}"
    )
    structure = [
        f"{FILLER_COLUMN} String",
        *(f"{fields[c.name].name} {fields[c.name].spooled_as}" for c in columns),
        f"part String, digest FixedString({row_hash.HEX_DIGITS})",
    ]
    # A value that no export would take must not pass for an expired one.
    conversion_errors = [
        f"notEmpty({fields[c.name].conversion_error})"
        for c in columns
        if fields[c.name].conversion_error
    ]
    counts = f"({is_kept})", f"({' OR '.join(conversion_errors) or 0})"
    sums = "if({1}, count(), countIf({0})), sumIf({2}, {0})".format(
        *counts, big_endian("unhex(digest)")
    )
    found: dict[str, Checksum] = defaultdict(Checksum)
    with engine.spool(", ".join(structure), widest_row=widest_row(columns)) as spool:
        spool.use_time_zone(plan.target.time_zone)
        has_more = True
        while has_more:
            has_more = spool.fill(chunks, "TabSeparated")
            for group, rows, checksum in spool.rows(
                f"SELECT part, {sums} FROM {spool.table} GROUP BY part"
            ):
                if rows:
                    found[cut.id_of_group(group or None)] += Checksum(rows, checksum)
            spool.clear()
    return dict(found)
