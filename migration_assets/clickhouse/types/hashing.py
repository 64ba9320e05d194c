"""Has moved to row_hashes.native."""

from migration_assets.clickhouse.row_hashes.native import *  # noqa: F403
