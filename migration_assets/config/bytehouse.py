"""Settings for a ByteHouse target."""

from typing import Literal

from migration_assets.config.servers import Limits
from migration_assets.config.values import Section


class ByteHouseSettings(Section):
    type: Literal["bytehouse"]
    limits: Limits = Limits()


class ByteHouseTableOptions(Section):
    """Keys of a `tables` entry that only a ByteHouse target reads."""
