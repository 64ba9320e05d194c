"""Exports only the rows past an earlier export's last key, while that one's rows are untouched."""

from dataclasses import replace

from migration_assets.model.manifest import Snapshot
from migration_assets.sources.base import ExportOrder
from migration_assets.sources.engine import Engine
from migration_assets.sources.mysql.connection import Session
from migration_assets.sources.mysql.export import Export
from migration_assets.sources.mysql.index import last_rewrite
from migration_assets.sources.mysql.quoting import identifier
from migration_assets.sources.mysql.reading import Reading


def watermark_of(order: ExportOrder, last_key: int | None) -> str:
    rewrite = last_rewrite(order.partition)
    return f"{rewrite}/{last_key}" if rewrite and last_key is not None else ""


def export_increment(
    session: Session, reading: Reading, engine: Engine, order: ExportOrder
) -> Snapshot | None:
    """If the log shows only inserts since the base, an equal count proves that none came late."""
    base, column = order.base, reading.key_column
    if not base or not base.watermark or not column:
        return None
    rewrite, last_key = base.watermark.split("/")
    if rewrite != last_rewrite(order.partition):
        return None
    key, name = order.partition.id, identifier(column.name)
    session.rows("START TRANSACTION WITH CONSISTENT SNAPSHOT")
    earlier = session.value(
        f"SELECT COUNT(*) {reading.rows_sql([key], f'{name} <= {int(last_key)}')}"
    )
    tail = None
    if earlier == base.checksum.rows:
        tail = Export(reading, engine, [order]).run(session, f"{name} > {int(last_key)}")[key]
    session.rows("ROLLBACK")
    return tail and replace(tail, is_increment=True)
