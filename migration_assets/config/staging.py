"""Where the files are staged, and how each side reaches them."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote, urlsplit

from pydantic import AfterValidator, ByteSize, Field, PrivateAttr, model_validator

from migration_assets.config.values import AnyCase, Seconds, Secret, Section

# In the vendor's layout, where we keep all but the finished files.
OWN_FOLDER = "_migration_assets/"

# bucket.s3.region.amazonaws.com, and its like at Volcengine, Alibaba, Huawei and Tencent.
_VIRTUAL_HOST = re.compile(
    r"(?P<bucket>.+)\.(?P<service>(?:s3|tos|oss|obs|cos)[.-].+\.[a-z]+(?::\d+)?)"
)
_REGION = re.compile(r"(?:s3|tos-s3|oss|obs|cos)[.-]([a-z]{2}-[a-z0-9-]+?)(?:-internal)?\.")

# A server's own key, and the shared ones that then no longer apply to it.
_WAYS_IN = ("named_collection", "server_credentials")
_DISPLACES = {
    "access_key": ("session_token", "role_arn", "external_id", *_WAYS_IN),
    "role_arn": ("external_id", *_WAYS_IN),
    **dict.fromkeys(_WAYS_IN, _WAYS_IN),
}


@dataclass(frozen=True)
class Location:
    """A folder in a bucket, and the endpoint that serves it."""

    endpoint: str | None  # None for AWS's own
    bucket: str
    prefix: str  # empty, or ending in a slash
    virtual_hosted: bool
    region: str | None

    @property
    def is_aws(self) -> bool:
        """Says whether the store is Amazon's own."""
        return not self.endpoint or bool(re.search(r"\.amazonaws\.com(\.cn)?$", self.endpoint))

    def path(self, key: str = "") -> str:
        """Returns a key's path from the root of the bucket, as a URL spells it."""
        return quote(self.prefix) + key

    def url(self, key: str = "") -> str:
        """Returns a key's http(s) URL."""
        path = self.path(key)
        if self.endpoint is None:
            region = f".{self.region}" if self.region else ""
            return f"https://{self.bucket}.s3{region}.amazonaws.com/{path}"
        if self.virtual_hosted:
            return f"{self.endpoint.replace('://', f'://{self.bucket}.')}/{path}"
        return f"{self.endpoint}/{self.bucket}/{path}"


def locate(url: str, region: str | None = None) -> Location:
    """Parses a staging URL, or raises ValueError."""
    if re.search(r"[*?{}#]", url) or re.search(r"[*?{}]", unquote(url)):
        raise ValueError("the URL may not hold any of * ? { } #")
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise ValueError("put the keys in access_key and secret_key, not in the URL")
    folders = [folder for folder in unquote(parts.path).split("/") if folder]
    endpoint, virtual_hosted = None, True
    if parts.scheme == "s3" and parts.netloc:
        bucket = parts.netloc
    elif parts.scheme not in ("http", "https") or not parts.netloc:
        raise ValueError("expected s3://bucket/dir or http(s)://host/bucket/dir")
    elif match := _VIRTUAL_HOST.fullmatch(parts.netloc.lower()):
        bucket, endpoint = match["bucket"], f"{parts.scheme}://{match['service']}"
    elif folders:
        bucket, endpoint, virtual_hosted = folders.pop(0), f"{parts.scheme}://{parts.netloc}", False
    else:
        raise ValueError("the URL names no bucket; expected http(s)://host/bucket/dir")
    named_region = _REGION.search(endpoint or "")
    prefix = "".join(f"{folder}/" for folder in folders)
    return Location(
        endpoint, bucket, prefix, virtual_hosted, region or (named_region and named_region[1])
    )


def _valid_url(url: str) -> str:
    locate(url)
    return url


StagingUrl = Annotated[str, AfterValidator(_valid_url)]


class StagingOverride(Section):
    """One server's own way to the staging folder. Unset keys are as under `staging`."""

    url: StagingUrl | None = Field(
        default=None, description="The address by which this server reaches the folder."
    )
    access_key: Secret | None = Field(
        default=None,
        description="Sent to the servers too. Unset: the worker uses the AWS default chain.",
    )
    secret_key: Secret | None = Field(default=None, description="Goes with `access_key`.")
    session_token: Secret | None = Field(
        default=None, description="If those keys are temporary. Nothing can renew them."
    )
    role_arn: Annotated[str, Field(pattern=r"^arn:\S{16,}$")] | None = Field(
        default=None,
        description=(
            "A role for the worker to assume. Its temporary keys are renewed, and sent to the "
            "servers."
        ),
    )
    external_id: Secret | None = Field(
        default=None, description="If the role's trust policy asks for one."
    )
    named_collection: Annotated[str, Field(min_length=1)] | None = Field(
        default=None,
        description=(
            "A ClickHouse named collection whose `url` is the bucket. Servers use it, and are "
            "sent no keys."
        ),
    )
    server_credentials: Annotated[Literal["own", "worker"], AnyCase] | None = Field(
        default=None,
        description=(
            "Whether servers use credentials of their own, or are sent the worker's. Unset: "
            "`worker` if the file gives keys or a role."
        ),
    )

    @model_validator(mode="after")
    def _has_whole_credentials(self) -> Self:
        if bool(self.access_key) != bool(self.secret_key):
            raise ValueError("give both access_key and secret_key, or neither")
        if self.session_token and not self.access_key:
            raise ValueError("session_token needs access_key and secret_key")
        if self.external_id and not self.role_arn:
            raise ValueError("external_id needs role_arn")
        if self.named_collection and self.server_credentials:
            raise ValueError("give named_collection or server_credentials, not both")
        return self


class StagingSettings(StagingOverride):
    """The `staging` section."""

    url: StagingUrl = Field(
        description=(
            "`s3://bucket/dir`, or an http(s) URL, path-style or virtual-hosted (S3, MinIO, TOS, "
            "OSS, OBS). Give each migration a folder of its own."
        )
    )
    role_duration: Seconds = Field(
        default=3600.0,
        ge=900,
        le=43200,
        description=(
            "How long the role's keys last, from 15m to 12h. A statement has at least half of it."
        ),
    )
    region: str | None = Field(default=None, description="Unset: from the URL.")
    ca_file: str | None = Field(default=None, description="The authority that the worker trusts.")
    file_size: ByteSize = Field(
        default=ByteSize(2**30),
        gt=0,
        description="A partition that takes more on the source splits into files, at most 32.",
    )
    layout: Annotated[Literal["own", "vendor"], AnyCase] = Field(
        default="own", description="`vendor` puts files where ByteHouse's scripts do."
    )

    # `url` may become a server's, which the worker need not be able to reach.
    _worker_url: str = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        """Remembers the worker's own URL."""
        self._worker_url = self.url

    @property
    def identity(self) -> "StagingSettings":
        """Returns what the worker needs to get these credentials, equal for all who use them."""
        return self.model_copy(
            update={"url": self._worker_url, "layout": "own", **dict.fromkeys(_WAYS_IN)}
        )

    @property
    def sends_keys(self) -> bool:
        """Says whether servers are sent the worker's keys.

        Those that the worker merely found may be a person's own, so they go only on request.
        """
        if self.named_collection or self.server_credentials:
            return self.server_credentials == "worker"
        return bool(self.access_key or self.role_arn)

    @property
    def location(self) -> Location:
        """Returns the folder that holds this migration's own files."""
        found = locate(self.url, self.region)
        return replace(found, prefix=found.prefix + OWN_FOLDER * (self.layout == "vendor"))

    @property
    def outer(self) -> "StagingSettings":
        """Returns settings whose keys start at `url`, whatever the layout."""
        return self.model_copy(update={"layout": "own"})

    def seen_from(self, override: StagingOverride) -> "StagingSettings":
        """Returns the settings as they are for a server with this override."""
        given = {name: value for name, value in override if value is not None}
        displaced = {name: None for key in given for name in _DISPLACES.get(key, ())}
        return self.model_copy(update=displaced | given)
