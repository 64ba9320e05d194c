"""Has moved to row_hashes.portable."""

from migration_assets.clickhouse.row_hashes.portable import *  # noqa: F403
