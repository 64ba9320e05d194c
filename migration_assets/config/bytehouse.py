"""Settings for a ByteHouse target."""

from typing import Annotated, Literal

from pydantic import Field, FilePath

from migration_assets.config.servers import ClickHouseSettings, Host, Limits
from migration_assets.config.staging import StagingOverride
from migration_assets.config.values import OneOrMany, Secret, Section, Settings


class ByteHouseSettings(Section):
    type: Literal["bytehouse"]
    host: Host
    port: int = Field(default=19000, ge=1, le=65535)
    user: str = "bytehouse"
    # The API key, unless `user` names a database user.
    password: Secret
    secure: bool = True
    verify: bool = True
    ca_file: FilePath | None = None
    # Unset: the tenant's default.
    virtual_warehouse: str = ""
    # Unset: each scratch table goes beside its live table.
    scratch_database: str = ""
    limits: Limits = Limits()
    query_settings: Settings = {}
    staging: StagingOverride = StagingOverride()

    @property
    def connection(self) -> ClickHouseSettings:
        """ByteHouse speaks ClickHouse's native protocol."""
        own = ("type", "virtual_warehouse", "scratch_database")
        shared = {name: value for name, value in self if name not in own}
        return ClickHouseSettings(type="clickhouse", protocol="native", **shared)


class ByteHouseTableOptions(Section):
    """Keys of a `tables` entry that only a ByteHouse target reads."""

    # Source columns that `verify` adds up on both sides.
    sum_columns: Annotated[tuple[str, ...], OneOrMany] = ()
