"""Where the files are staged, and how each side reaches them."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self
from urllib.parse import quote, unquote, urlsplit

from pydantic import AfterValidator, ByteSize, Field, SecretStr, model_validator

from migration_assets.config.values import AnyCase, Secret, Section

# In the vendor's layout, where we keep all but the finished files.
OWN_FOLDER = "_migration_assets/"

# bucket.s3.region.amazonaws.com, and its like at Volcengine, Alibaba, Huawei and Tencent.
_VIRTUAL_HOST = re.compile(
    r"(?P<bucket>.+)\.(?P<service>(?:s3|tos|oss|obs|cos)[.-].+\.[a-z]+(?::\d+)?)"
)
_REGION = re.compile(r"(?:s3|tos-s3|oss|obs|cos)[.-]([a-z]{2}-[a-z0-9-]+?)(?:-internal)?\.")


@dataclass(frozen=True)
class Location:
    endpoint: str | None  # None for AWS's own
    bucket: str
    prefix: str  # empty, or ending in a slash
    virtual_hosted: bool
    region: str | None

    def url(self, key: str = "") -> str:
        path = quote(self.prefix) + key
        if self.endpoint is None:
            region = f".{self.region}" if self.region else ""
            return f"https://{self.bucket}.s3{region}.amazonaws.com/{path}"
        if self.virtual_hosted:
            return f"{self.endpoint.replace('://', f'://{self.bucket}.')}/{path}"
        return f"{self.endpoint}/{self.bucket}/{path}"


def locate(url: str, region: str | None = None) -> Location:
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
    """A server's own way to the staging folder."""

    url: StagingUrl | None = None
    access_key: Secret | None = None
    secret_key: Secret | None = None

    @model_validator(mode="after")
    def _keys_come_in_pairs(self) -> Self:
        if bool(self.access_key) != bool(self.secret_key):
            raise ValueError("give both access_key and secret_key, or neither")
        return self


class StagingSettings(StagingOverride):
    url: StagingUrl
    access_key: Secret = SecretStr("")
    secret_key: Secret = SecretStr("")
    region: str | None = None
    ca_file: str | None = None
    file_size: ByteSize = Field(default=ByteSize(2**30), gt=0)
    layout: Annotated[Literal["own", "vendor"], AnyCase] = "own"

    @property
    def location(self) -> Location:
        found = locate(self.url, self.region)
        return replace(found, prefix=found.prefix + OWN_FOLDER * (self.layout == "vendor"))

    @property
    def outer(self) -> "StagingSettings":
        """With keys that start at `url`, whatever the layout."""
        return self.model_copy(update={"layout": "own"})

    def seen_from(self, override: StagingOverride) -> "StagingSettings":
        given = {name: value for name, value in override if value is not None}
        return self.model_copy(update=given)
