"""Settings for a ByteHouse target."""

from typing import Literal

from pydantic import Field, FilePath

from migration_assets.config.servers import (
    ClickHouseSettings,
    Host,
    Limits,
    ServerLimits,
    ServerSettings,
)
from migration_assets.config.staging import StagingOverride
from migration_assets.config.values import Secret, Settings


class ByteHouseSettings(ServerSettings):
    """The `target` section for ByteHouse."""

    url_schemes = ("bytehouse",)
    url_example = "bytehouse://HOST"

    type: Literal["bytehouse"]
    host: Host = Field(description="The tenant's gateway.")
    port: int = Field(default=19000, ge=1, le=65535, description="Of the native protocol.")
    user: str = Field(default="bytehouse", description="Or `account::user` for a database user.")
    password: Secret = Field(description="The API key, or the database user's password.")
    secure: bool = Field(default=True, description="TLS.")
    verify: bool = Field(default=True, description="`false` accepts any certificate.")
    ca_file: FilePath | None = Field(
        default=None, description="The authority to trust. Unset: the system's."
    )
    virtual_warehouse: str = Field(
        default="", description="Sent with every statement. Unset: the tenant's default."
    )
    scratch_database: str = Field(
        default="",
        description="Where scratch tables go; created if missing. Unset: beside each live table.",
    )
    limits: ServerLimits = Limits()
    query_settings: Settings = Field(
        default={},
        description=(
            "Settings for every statement, over `max_execution_time: 3600` and "
            "`optimize_unique_table_write: 1`. `dialect_type` is always `CLICKHOUSE`."
        ),
    )
    staging: StagingOverride = Field(
        default=StagingOverride(),
        description="The tenant's own way to the same staging folder. It takes only lasting keys.",
    )

    @property
    def connection(self) -> ClickHouseSettings:
        """Returns the same connection as ClickHouse's settings, whose native protocol it speaks."""
        own = ("type", "virtual_warehouse", "scratch_database")
        shared = {name: value for name, value in self if name not in own}
        return ClickHouseSettings(type="clickhouse", protocol="native", **shared)
