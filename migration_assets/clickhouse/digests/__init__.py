"""Checksum schemes in ClickHouse's SQL, by the names that manifests record."""

from collections.abc import Callable, Sequence

from migration_assets.clickhouse.digests import mysql, mysql_crc, mysql_quick, native, portable

# An expression, its type on the source, and its type where it is read.
Value = tuple[str, str, str]

DIGESTS: dict[str, Callable[[Sequence[Value]], str]] = {
    native.SCHEME: native.row_digest,
    portable.SCHEME: portable.row_digest,
    mysql.SCHEME: mysql.row_digest,
    mysql_quick.SCHEME: mysql_quick.row_digest,
    mysql_crc.SCHEME: mysql_crc.row_digest,
    mysql_crc.QUICK_SCHEME: mysql_crc.quick_row_digest,
}
