"""Which tables can be synchronized row by row, and how well."""

from migration_assets.sources.mysql.catalogue import Layout
from migration_assets.sources.mysql.rows.values import can_replay


def row_notes(layout: Layout) -> list[str]:
    if not layout.entry.syncs_rows or layout.locator:
        return []
    reason = "It has no key that is copied"
    if layout.expires_rows:
        reason = "A TTL could remove a row's newest version and leave an older one"
    elif layout.row_key:
        reason = f"The binlog's values of {layout.row_key[0].name} cannot be looked up"
    return [f"{reason}, so changes move by partition, as under `sync: partitions`."]


def unfitness(layout: Layout, obstacle: str, *, is_filtered: bool = False) -> str:
    """Empty if it is fit. `obstacle` is why the binlog is of no use, if it is not."""
    if layout.entry.syncs_rows and obstacle:
        return f"`sync: rows` needs the binlog, but {obstacle}"
    skipped, cut = layout.entry.skipped_changes, layout.partitioning.column
    if not skipped:
        return ""
    opaque = ", ".join(column.name for column in layout.copied if not can_replay(column))
    obstacles = {
        "a `ttl` makes it move by partition": layout.expires_rows,
        f"its {layout.unstable_part} may depend on more than the row": layout.unstable_part,
        "the binlog's rows reach `where` as local times, which UNIX_TIMESTAMP can misread": (
            "unix_timestamp" in layout.entry.where.lower()
            and any(c.is_local for c in layout.copied)
        ),
        "it needs a key of integers, dates, bytes, or text in UTF-8 or latin1": (
            not layout.row_key or layout.locator != layout.row_key
        ),
        f"the binlog's values of {opaque} cannot be replayed; use exclude_columns": opaque,
        "foreign keys cascade into it, which the binlog does not show": layout.cascades,
        "binlog-do-db or binlog-ignore-db can hide changes; remove the filter": is_filtered,
        "it is system-versioned": layout.table.kind != "BASE TABLE",
        "a skipped update could move a row to another partition; partition it by its key": (
            "update" in skipped and cut and cut not in layout.row_key
        ),
    }
    reason = next((text for text, applies in obstacles.items() if applies), "")
    return reason and f"It cannot skip {', '.join(skipped)}: {reason}."
