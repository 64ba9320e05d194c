"""Settings for a MaxCompute source."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from migration_assets.config.parameters import Template, TimeZone
from migration_assets.config.servers import Limits
from migration_assets.config.values import AnyCase, Seconds, Secret, Section

NullCollections = Literal["stop", "flag", "empty"]


def _valid_endpoint(url: str) -> str:
    parts = urlsplit(url)
    is_plain = parts.hostname and parts.port != 0 and not set(url) & set("@?# ")
    if parts.scheme not in ("http", "https") or not is_plain:
        raise ValueError("expected a URL such as https://service.REGION.maxcompute.aliyun.com/api")
    return url.rstrip("/")


Endpoint = Annotated[str, AfterValidator(_valid_endpoint)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")]


class MaxComputeSettings(Section):
    type: Literal["maxcompute"]
    endpoint: Endpoint
    # Unset: the service names one.
    tunnel_endpoint: Endpoint | None = None
    project: Name
    # For a project that has schemas.
    default_schema: Name | None = None
    access_key: Secret
    secret_key: Secret
    security_token: Secret | None = None
    # An exclusive Tunnel resource group.
    quota: str | None = None
    # Of the target's time columns, and of times written in `where`. Unset: UTC, and the project's.
    time_zone: TimeZone | None = None
    compress: bool = False
    # How long a request may be throttled or fail without bringing a row.
    retry_deadline: Seconds = Field(default=600.0, gt=0)
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _can_be_honoured(self) -> Self:
        if self.limits.threads or self.limits.memory or self.limits.bandwidth:
            raise ValueError("of the limits, a MaxCompute source takes only concurrency")
        if not (self.access_key.get_secret_value() and self.secret_key.get_secret_value()):
            raise ValueError("access_key and secret_key must not be empty")
        return self


class Constant(Section):
    value: Template
    type: str = Field(default="String", pattern=r"^\w+(\([\w ,'/()+-]*\))?$")

    @model_validator(mode="before")
    @classmethod
    def _from_bare_value(cls, data: Any) -> Any:
        return data if isinstance(data, dict) else {"value": data}


class MaxComputeTableOptions(Section):
    """Keys of a `tables` entry that only a MaxCompute source reads."""

    missing_partitions: Annotated[Literal["error", "ignore"], AnyCase] = "error"
    # Further columns, by name.
    constants: dict[Annotated[str, Field(min_length=1)], Constant] = {}
    # ClickHouse has no NULL array, map or tuple.
    null_collections: Annotated[NullCollections, AnyCase] = "stop"
    # TIMESTAMP in microseconds, which reach the years 1 to 9999. Read by SQL.
    wide_timestamps: bool = False
    # These two run SQL jobs, which MaxCompute bills.
    read_by_sql: bool = False
    compare_by_sql: bool = False
