"""How to reach a source or a target."""

from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field, FilePath, SecretStr, model_validator

from migration_assets.config.staging import StagingOverride
from migration_assets.config.values import AnyCase, OneOrMany, Secret, Section, Settings

_NATIVE_PORTS = (9000, 9440)
_TLS_PORTS = (443, 8443, 9440)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def split_host(text: str) -> tuple[str, int | None]:
    if any(mark in text for mark in "/@, "):
        raise ValueError("expected one host name or host:port, with no scheme, user or path")
    if text.count(":") > 1 and not text.startswith("["):
        return text, None
    parts = urlsplit(f"//{text}")
    if not parts.hostname:
        raise ValueError("expected a host name")
    return parts.hostname, parts.port


def _valid_host(text: str) -> str:
    split_host(text)
    return text


Host = Annotated[str, AfterValidator(_valid_host)]


class Limits(Section):
    """Caps on what the migration may take from each server."""

    concurrency: int = Field(default=4, ge=1, le=64)
    threads: int | None = Field(default=None, ge=1)
    memory: ByteSize | None = Field(default=None, gt=0)
    bandwidth: ByteSize | None = Field(default=None, gt=0)


class ClickHouseSettings(Section):
    type: Literal["clickhouse"]
    host: Host | None = None
    # Shards, each a host or a list of replicas.
    hosts: tuple[Annotated[tuple[Host, ...], OneOrMany, Field(min_length=1)], ...] = ()
    port: int | None = Field(default=None, ge=1, le=65535)
    user: str = "default"
    password: Secret = SecretStr("")
    protocol: Annotated[Literal["http", "native"], AnyCase] | None = None
    secure: bool | None = None
    verify: bool = True
    ca_file: FilePath | None = None
    limits: Limits = Limits()
    query_settings: Settings = {}
    staging: StagingOverride = StagingOverride()

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if bool(self.host) == bool(self.hosts):
            raise ValueError("give either host or hosts")
        addresses = [address for shard in self.shards for address in shard]
        if len(set(addresses)) < len(addresses):
            raise ValueError("hosts names one server twice")
        return self

    @property
    def shards(self) -> list[list[Address]]:
        shards = ((self.host,),) if self.host else self.hosts
        return [[self._address(host) for host in replicas] for replicas in shards]

    def uses_native(self, port: int) -> bool:
        return self.protocol == "native" if self.protocol else port in _NATIVE_PORTS

    def uses_tls(self, port: int) -> bool:
        implied = port in _TLS_PORTS or self.ca_file is not None
        return implied if self.secure is None else self.secure

    def _address(self, text: str) -> Address:
        host, port = split_host(text)
        plain, tls = _NATIVE_PORTS if self.protocol == "native" else (8123, 8443)
        return Address(host, port or self.port or (tls if self.uses_tls(0) else plain))


class ClickHouseTargetSettings(ClickHouseSettings):
    cluster: str = ""
    # Unset: where a shard has several replicas.
    replicated: bool | None = None

    @model_validator(mode="after")
    def _shards_have_a_cluster(self) -> Self:
        if len(self.hosts) > 1 and not self.cluster:
            raise ValueError("several shards need `cluster`, their name in system.clusters")
        return self
