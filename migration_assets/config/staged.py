"""Settings for one half of a migration, and for the shape of the files between the halves."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from migration_assets.config.servers import Limits
from migration_assets.config.values import OneOrMany, Section, normal_key
from migration_assets.model.files import SUFFIXES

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
