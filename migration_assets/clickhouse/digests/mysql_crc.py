"""The first MySQL schemes, which give a row and its mirror image the same hash.

They only serve to check old records as those are upgraded. The text of their SQL must not change,
since stored keys of transforms are hashes of it.
"""

from collections.abc import Sequence

from migration_assets.clickhouse.digests import mysql, mysql_quick

SCHEME, QUICK_SCHEME = "mysql-1", "mysql-1-quick"
# By the scheme that took its place.
REPLACED = {mysql.SCHEME: SCHEME, mysql_quick.SCHEME: QUICK_SCHEME}


def row_hash(values: Sequence[tuple[str, str, str]]) -> str:
    return _hash_sql(mysql.line_sql(values, mysql.as_text))


def quick_row_hash(values: Sequence[tuple[str, str, str]]) -> str:
    return _hash_sql(mysql.line_sql(values, mysql_quick.as_text))


def _hash_sql(line: str) -> str:
    return f"(toUInt64(CRC32({line})) * CRC32(reverse({line})))"
