"""Has moved to row_hashes.schemes."""

from migration_assets.clickhouse.row_hashes.schemes import *  # noqa: F403
