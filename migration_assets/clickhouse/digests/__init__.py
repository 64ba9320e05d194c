"""Checksum schemes in ClickHouse's SQL, by the names that manifests record."""

from collections.abc import Callable, Sequence

from migration_assets.clickhouse.digests import mysql, mysql_crc, mysql_quick, native, portable

# An expression, its type on the source, and its type where it is read.
Value = tuple[str, str, str]

ROW_HASHES: dict[str, Callable[[Sequence[Value]], str]] = {
    native.SCHEME: native.row_hash,
    portable.SCHEME: portable.row_hash,
    mysql.SCHEME: mysql.row_hash,
    mysql_quick.SCHEME: mysql_quick.row_hash,
    mysql_crc.SCHEME: mysql_crc.row_hash,
    mysql_crc.QUICK_SCHEME: mysql_crc.quick_row_hash,
}
