"""How exported rows become the target's: computed columns, unique keys and rejected rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Literal, NamedTuple, Self

from migration_assets.model.checksum import Checksum
from migration_assets.model.hashing import short_hash
from migration_assets.model.manifest import Field, Manifest
from migration_assets.model.stored import stored_as


class OnFailedBatch(StrEnum):
    """What to do with rows that the target refuses."""

    STOP = "stop"
    ISOLATE = "isolate"
    REJECT = "reject"


class OnConflict(StrEnum):
    """What to do with rows that have one unique key."""

    ERROR = "error"
    REPLACE = "replace"
    KEEP = "keep"


class Batch(NamedTuple):
    """The most that one write holds. Zero leaves it to the server."""

    rows: int = 0
    bytes: int = 0


class RejectLimit(NamedTuple):
    """The most rows of a partition that may be rejected, as a count or a percentage."""

    amount: Fraction
    is_percentage: bool

    def rows_of(self, exported: int) -> int:
        """Returns the limit for a partition of this many rows."""
        return int(self.amount * exported / 100 if self.is_percentage else self.amount)


class Computed(NamedTuple):
    """A transformed or an added column."""

    name: str
    sql: str
    type: str


@dataclass(frozen=True, kw_only=True)
class Transforms:
    """A table's write controls. Never stored, since an expression may hold a secret."""

    computed: tuple[Computed, ...]
    # The source's, if the target's differs.
    time_zone: str
    on_failed_batch: OnFailedBatch
    reject_limit: RejectLimit
    unique_key: tuple[str, ...]
    on_conflict: OnConflict
    conflict_order: tuple[str, ...]

    def written(self, copied: Sequence[Field]) -> tuple[Field, ...]:
        """Returns the columns that the target gets: those copied, transformed or added."""
        types = dict(copied) | {column.name: column.type for column in self.computed}
        return tuple(map(Field._make, types.items()))

    @cached_property
    def key(self) -> str:
        """A hash of what becomes of good rows. Empty if they arrive as they are."""
        if not self.computed and not self.unique_key:
            return ""
        conflicts = self.unique_key and (
            self.unique_key,
            self.on_conflict.value,
            self.conflict_order,
        )
        return short_hash(sorted(map(tuple, self.computed)), self.time_zone, conflicts)

    @property
    def rejection(self) -> str:
        return (
            f"{self.on_failed_batch} "
            f"{self.reject_limit.amount}{'%' * self.reject_limit.is_percentage}"
        )

    @property
    def computed_names(self) -> set[str]:
        return {column.name for column in self.computed}

    @property
    def rejects(self) -> bool:
        return self.on_failed_batch is not OnFailedBatch.STOP


@dataclass(frozen=True, kw_only=True)
class RejectedRows:
    """Rows that are in files of the staging area, and not on the target."""

    kind: Literal["rejected", "conflicting"]
    # Of rejected rows as they were exported; of conflicting rows as they would be written.
    checksum: Annotated[Checksum, stored_as("fingerprint")]
    files: tuple[str, ...]
    # The commonest, each with its number of rows.
    reasons: tuple[str, ...]
    url: str = ""
    # What decided which rows to reject: see `TablePlan.rejection_rules`.
    rules: str = ""

    def __str__(self) -> str:
        rows = self.checksum.rows
        return f"{rows:,} {self.kind} row{'s' * (rows != 1)} set aside in {self.url}"


@dataclass(frozen=True, kw_only=True)
class TransformedExport(Manifest):
    """An export as it is loaded: its fields and checksums are those of the rows written."""

    export: Manifest
    transforms: Transforms
    rejected: RejectedRows | None = None
    # Under `mode: append`, rows that count as delivered though a conflict keeps them out.
    displaced: tuple[RejectedRows, ...] = ()

    @classmethod
    def of(cls, export: Manifest, transforms: Transforms) -> Self:
        """Wraps an export. The checksums stay the export's until `with_rows` sets them."""
        transformed = cls(**vars(export), export=export, transforms=transforms)
        return replace(transformed, fields=transforms.written(export.fields))

    def with_rows(self, written: Checksum) -> Self:
        """Returns it with the checksum of the rows that are written."""
        # Rows with one unique key may fold into one until their conflict is resolved.
        return replace(self, stored=written, final=None if self.transforms.unique_key else written)
