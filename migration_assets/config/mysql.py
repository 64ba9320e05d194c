"""Settings for a MySQL or MariaDB source."""

from typing import Annotated, Literal, Self

from pydantic import Field, FilePath, SecretStr, model_validator

from migration_assets.config.servers import Address, Host, Limits, split_host
from migration_assets.config.values import AnyCase, OneOrMany, Secret, Section

Period = Literal["day", "week", "month"]
ZeroDates = Literal["stop", "epoch", "nullify"]
OutOfRangeDates = Literal["keep", "clamp"]


class MySqlSettings(Section):
    type: Literal["mysql"]
    host: Host
    port: int = Field(default=3306, ge=1, le=65535)
    user: str
    password: Secret = SecretStr("")
    # Unset: TLS if the server offers it, with no check of its certificate.
    secure: bool | None = None
    verify: bool = True
    ca_file: FilePath | None = None
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if self.limits.threads or self.limits.memory or self.limits.bandwidth:
            raise ValueError("of the limits, a MySQL source takes only concurrency")
        if self.ca_file and self.secure is False:
            raise ValueError("ca_file needs TLS; remove it, or `secure: false`")
        return self

    @property
    def address(self) -> Address:
        host, port = split_host(self.host)
        return Address(host, port or self.port)


class PartitionBy(Section):
    column: str
    every: Annotated[Period, AnyCase] | None = None
    width: int | None = Field(default=None, ge=1, lt=2**63)

    @model_validator(mode="after")
    def _cuts_one_way(self) -> Self:
        if self.every and self.width:
            raise ValueError("give `every` for a date or `width` for an integer, not both")
        return self


class MySqlTableOptions(Section):
    """Keys of a `tables` entry that only a MySQL source reads."""

    zero_dates: Annotated[ZeroDates, AnyCase] = "stop"
    out_of_range_dates: Annotated[OutOfRangeDates, AnyCase] = "keep"
    # Text columns to copy in their own character set.
    raw_columns: Annotated[tuple[str, ...], OneOrMany] = ()
    # Shows changes where the binlog cannot. Unset: the ON UPDATE CURRENT_TIMESTAMP column.
    updated_at: str | None = None
