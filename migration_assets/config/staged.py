"""Settings for one half of a migration, and for the shape of the files between the halves."""

import codecs
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from migration_assets.config.servers import Limits
from migration_assets.config.values import AnyCase, OneOrMany, Section, normal_key
from migration_assets.model.manifest import SUFFIXES

MAX_SPLIT_COUNT = 256
FILE_FORMATS = ("Parquet", "JSONEachRow", "ORC", "CSV", "CSVWithNames", "TSV")


def file_format(text: object) -> str:
    for name in FILE_FORMATS:
        if name.lower() == normal_key(text):
            return name
    raise ValueError(f"expected one of {', '.join(FILE_FORMATS)}")


def codec_named(text: object) -> str | None:
    name = normal_key(text)
    for codec, suffix in SUFFIXES.items():
        if name in (codec, suffix.lstrip(".")):
            return codec
    if name != "auto":
        raise ValueError(f"expected one of auto, {', '.join(SUFFIXES)}")
    return None


def encoding_named(text: str) -> str:
    if normal_key(text) == "binary":
        return "binary"
    try:
        "".encode(text)  # Unlike the lookup, this refuses codecs that are not for text.
        return codecs.lookup(text).name
    except (LookupError, ValueError):
        raise ValueError("expected an encoding such as windows-1252 or utf-16, or binary") from None


def _one_of(*names: str) -> object:
    return Literal[names]


class StagedSettings(Section):
    """Files that someone else put in the staging folder."""

    type: Literal["staged"]
    time_zone: str = Field(
        default="",
        pattern=r"^[\w/+-]*$",
        description=(
            "Of times written as text with no zone, in columns that name none. Unset: the target's."
        ),
    )
    limits: Limits = Field(
        default=Limits(), description="Caps on what the migration may take from each server."
    )


class NoTargetSettings(Section):
    """The migration ends with the files."""

    type: Literal["none"]
    limits: Limits = Field(
        default=Limits(), description="Caps on what the migration may take from each server."
    )


class FileOptions(Section):
    """To shape an export from ClickHouse, or to find staged files."""

    engines: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(),
        description="A pattern covers only tables with one of these in the name of their engine.",
    )
    split_by_partition: bool = Field(
        default=True, description="If false, the table moves as one partition, `all`."
    )
    split_count: int = Field(
        default=1, ge=1, le=MAX_SPLIT_COUNT, description="Files for each partition and host."
    )
    split_columns: Annotated[tuple[str, ...], OneOrMany] = Field(
        default=(), description="Columns by which rows may be dealt to those files."
    )
    limit: int | None = Field(
        default=None,
        ge=1,
        lt=2**63,
        description="Only the first rows by sorting key. The table is then one partition.",
    )
    compression: Annotated[
        str | None, BeforeValidator(codec_named, json_schema_input_type=_one_of("auto", *SUFFIXES))
    ] = Field(
        default=None,
        description=(
            "Of files in the vendor's layout: `none`, `gzip`, `zstd`, `lz4`, `xz` or `bzip2`. "
            "Unset: none for Parquet, gzip for JSON."
        ),
    )

    format: Annotated[
        str, BeforeValidator(file_format, json_schema_input_type=_one_of(*FILE_FORMATS))
    ] = Field(
        default="Parquet",
        description=f"Of staged files whose names do not tell: {', '.join(FILE_FORMATS)}.",
    )
    header: bool | None = Field(
        default=None,
        description=(
            "Whether staged CSV and TSV files start with the columns' names. Unset: the first "
            "lines tell, or the partition stops."
        ),
    )
    encoding: Annotated[str, AfterValidator(encoding_named)] = Field(
        default="utf-8",
        description=(
            "Of staged CSV and TSV files, such as `windows-1252`. `binary` keeps bytes that are "
            "not UTF-8, in JSON too."
        ),
    )
    ambiguous_times: Annotated[Literal["stop", "accept"], AnyCase] = Field(
        default="stop",
        description=(
            "For a staged time that could be two instants. With `accept`, the server chooses in an "
            "hour that the clocks repeat, and a Parquet timestamp with no zone is in UTC."
        ),
    )
    null_collections: Annotated[Literal["stop", "flag", "empty"], AnyCase] = Field(
        default="stop",
        description=(
            "For a NULL array, map or struct in staged files or in MaxCompute, which ClickHouse "
            "lacks. `empty` stores it empty and counts it. From MaxCompute, `flag` stores it empty "
            "and adds a column `NAME_is_null`."
        ),
    )
    path: str = Field(
        default="",
        description=(
            "A pattern for the subfolders of staged files, such as `/day=2024-01-{01..15}/*`."
        ),
    )

    @property
    def is_whole(self) -> bool:
        """Whether the table moves as one partition. A limit counts rows across them all."""
        return not self.split_by_partition or self.limit is not None
