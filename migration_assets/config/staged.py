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


class StagedSettings(Section):
    """A source: files that someone else put in the staging folder."""

    type: Literal["staged"]
    # Of times written as text with no zone, in columns that name none. Unset: the target's.
    time_zone: str = Field(default="", pattern=r"^[\w/+-]*$")
    limits: Limits = Limits()


class NoTargetSettings(Section):
    """A target: the migration ends with the files."""

    type: Literal["none"]
    limits: Limits = Limits()


class FileOptions(Section):
    """Keys of a `tables` entry that shape an export, or that find staged files."""

    # A pattern covers only tables with one of these in the name of their engine.
    engines: Annotated[tuple[str, ...], OneOrMany] = ()
    split_by_partition: bool = True
    split_count: int = Field(default=1, ge=1, le=MAX_SPLIT_COUNT)
    split_columns: Annotated[tuple[str, ...], OneOrMany] = ()
    limit: int | None = Field(default=None, ge=1, lt=2**63)
    compression: Annotated[str | None, BeforeValidator(codec_named)] = None

    # For a staged source: the format of files whose names do not tell, and their subfolders.
    format: Annotated[str, BeforeValidator(file_format)] = "Parquet"
    path: str = ""

    @property
    def is_whole(self) -> bool:
        """Whether the table moves as one partition. A limit counts rows across them all."""
        return not self.split_by_partition or self.limit is not None
