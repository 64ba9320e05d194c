"""The same checksum as `mysql`, computed with a quicker function that ByteHouse lacks."""

from collections.abc import Sequence

from migration_assets.clickhouse.digests import mysql
from migration_assets.clickhouse.types import DataType
from migration_assets.clickhouse.types.parser import scale

SCHEME = "mysql-2-quick"


def row_hash(values: Sequence[tuple[str, str, str]]) -> str:
    return mysql.hash_sql(mysql.line_sql(values, as_text))


def as_text(value: str, source: DataType, held: DataType) -> str:
    # At any other scale it would round, and so hide a difference.
    if source.name == held.name == "Decimal" and scale(source) == scale(held):
        return f"toDecimalString({value}, {scale(source)})"
    return mysql.as_text(value, source, held)
