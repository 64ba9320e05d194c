"""Has moved to row_hashes.mysql."""

from migration_assets.clickhouse.row_hashes.mysql import *  # noqa: F403
