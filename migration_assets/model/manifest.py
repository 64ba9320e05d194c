"""What one export of one partition holds. Stored beside the files, and written last."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from migration_assets.model.files import PlainFiles
from migration_assets.model.fingerprint import EMPTY, Fingerprint
from migration_assets.model.table import TableName


class Route(StrEnum):
    PARTS = "parts"
    NATIVE = "native"
    PARQUET = "parquet"
    JSON = "jsoneachrow"


class Field(NamedTuple):
    """A copied column: its name on the target and its type on the source."""

    name: str
    type: str


@dataclass(frozen=True)
class StagedFile:
    key: str
    size: int
    etag: str


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What a source knows of the files that it wrote."""

    route: Route
    # The rows in the files. Unknown for parts that have yet to merge.
    stored: Fingerprint | None
    # The rows after the engine's merge rules. Unknown for unmerged rows of a moving source.
    settled: Fingerprint | None
    source_moved: bool = False
    # Each row ends with its digest, computed by the source before any encoding.
    has_row_digests: bool = False
    # Where this snapshot ends, in the source's own terms. Empty if it cannot be built upon.
    mark: str = ""
    # The files hold only what lies past the mark of the base that was offered.
    is_tail: bool = False
    # How many values a policy that the user chose has changed, by what it did.
    substitutions: dict[str, int] = field(default_factory=dict)
    # Set if the files have the columns' own names and types.
    plain: PlainFiles | None = None

    @property
    def fingerprint(self) -> Fingerprint:
        return self.settled or self.stored or EMPTY


@dataclass(frozen=True, kw_only=True)
class Manifest(Snapshot):
    format: Literal[1] = 1
    table: TableName
    stored_in: TableName
    partition: str
    attempt: str
    source_version: str
    recipe: str
    fields: tuple[Field, ...]
    digest: str
    # In loading order.
    files: tuple[StagedFile, ...]
    seconds: float
    # For a tail: the export that holds the rest. `stored` and `settled` then count both.
    base: "Manifest | None" = None

    @property
    def layers(self) -> list["Manifest"]:
        """Every export whose files this one needs, in loading order."""
        return [self.base, self] if self.base else [self]

    @property
    def is_comparable(self) -> bool:
        """Whether a query can read all its rows from its own files."""
        return self.route is not Route.PARTS and not self.base

    @property
    def rows_in_files(self) -> int:
        return (self.stored or self.fingerprint).rows - (
            self.base.fingerprint.rows if self.base else 0
        )

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files)
