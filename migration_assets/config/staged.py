"""Settings for a migration that only exports."""

from typing import Literal

from migration_assets.config.servers import Limits, ServerLimits, ServerSettings


class NoTargetSettings(ServerSettings):
    """The `target` section of a migration that ends with the files."""

    called = "files"

    type: Literal["none"]
    limits: ServerLimits = Limits()
