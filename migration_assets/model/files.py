"""Staged files that a user has shaped, or that other tools write or read."""

from dataclasses import dataclass, field

# Each whole-file codec, and what it adds to a file's name.
SUFFIXES = {"none": "", "gzip": ".gz", "zstd": ".zst", "lz4": ".lz4", "xz": ".xz", "bzip2": ".bz2"}
# The others are text.
TYPED_FORMATS = ("Parquet", "ORC")


@dataclass(frozen=True, kw_only=True)
class FileShape:
    """What a table's settings ask of its export."""

    # With the columns' own names and types.
    is_plain: bool = False
    route: str = ""
    compression: str | None = None
    split_count: int = 1
    split_columns: tuple[str, ...] = ()
    # The table counts as one partition, made of `partitions` or else of all.
    is_whole: bool = False
    partitions: tuple[str, ...] = ()
    limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class PlainFiles:
    """How to read files that have the columns' own names and types."""

    format: str
    compression: str
    # Someone else wrote them, so a column's type may hold less than the file's.
    is_foreign: bool = False
    # Of times that are written as text and name no zone.
    time_zone: str = ""
    # Columns whose value is in the name of a Hive folder.
    constants: tuple[tuple[str, str | None], ...] = ()
    # Arrays that list a bitmap's members, in any order.
    sets: tuple[str, ...] = ()
    where: str = ""
    # Of the rows with one key, only those of the highest version count, and repeats count once.
    key: tuple[str, ...] = ()
    version: str = ""
    # The worker wrote this CSV or TSV from the user's file. Left out of the text that a
    # partition's version is a hash of.
    is_rewritten: bool = field(default=False, repr=False)

    @property
    def extension(self) -> str:
        return self.format + SUFFIXES[self.compression]
