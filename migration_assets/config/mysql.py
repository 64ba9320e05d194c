"""Settings for a MySQL or MariaDB source."""

from typing import Literal

from migration_assets.config.servers import Limits
from migration_assets.config.values import Section


class MySqlSettings(Section):
    type: Literal["mysql"]
    limits: Limits = Limits()


class PartitionBy(Section):
    column: str


class MySqlTableOptions(Section):
    """Keys of a `tables` entry that only a MySQL source reads."""
