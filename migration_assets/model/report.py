"""What a cutover is signed off on."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal


class State(StrEnum):
    VERIFIED = "verified"
    BEHIND = "behind"
    NOT_LOADED = "not loaded"
    DIFFERENT = "different"
    UNCHECKED = "unchecked"


@dataclass(kw_only=True)
class PartitionReport:
    partition: str
    state: State
    detail: str = ""
    # Of the last check. None if there has been none.
    source_rows: int | None = None
    target_rows: int | None = None
    source_checksum: str = ""
    target_checksum: str = ""
    checked_at: str = ""
    # Whether this report read its rows, or relied on a check that still holds.
    scanned: bool = False
    source_version: str = ""
    # Rows that the file allows to stay off the target, and the files that hold them.
    rejected_rows: int = 0
    conflicting_rows: int = 0
    rejected_files: list[str] = field(default_factory=list)
    conflicting_files: list[str] = field(default_factory=list)
    # How many values a policy that the user chose has changed, by what it did.
    substitutions: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class TableReport:
    table: str
    target: str
    mode: str = ""
    where: str = ""
    source_position: str = ""
    sealed_at: str = ""
    lag_seconds: int = 0
    partitions: list[PartitionReport] = field(default_factory=list)
    conversions: list[str] = field(default_factory=list)
    # Columns and partitions that the file does not ask for.
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Load:
    """One partition arriving on the target."""

    table: str
    at: float
    rows: int
    seconds: float
    # The age of its newest write. None where the source does not tell.
    lag_seconds: int | None


@dataclass(frozen=True)
class Obstacle:
    table: str
    message: str


@dataclass(kw_only=True)
class Report:
    format: Literal[1] = 1
    # Whether all that was asked about is verified.
    ok: bool
    # "partial" if that was less than the whole migration.
    verdict: Literal["ready", "partial", "not ready"]
    at: str
    source: str
    target: str
    obstacles: list[Obstacle]
    tables: list[TableReport]
    # Views and the like that exist on the target.
    objects: list[str]
    not_migrated: dict[str, str]
    loads: list[Load] = field(default_factory=list)
