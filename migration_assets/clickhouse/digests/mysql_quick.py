"""Has moved to row_hashes.mysql."""

from migration_assets.clickhouse.row_hashes import mysql

SCHEME, row_hash = mysql.QUICK_SCHEME, mysql.quick_row_hash
