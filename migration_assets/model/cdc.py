"""The extra columns of a CDC table (`sync: rows`), and what a batch of changes did."""

from dataclasses import dataclass

from migration_assets.model.checksum import EMPTY, Checksum
from migration_assets.model.table import TableName

SIGN, VERSION = "_sign", "_version"
# The hash of a row as the source has it.
# It is stored only where transforms or added columns change the row.
STORED_HASH = "_digest"
# Tells rows apart where no key does.
ROW_ID = "_migration_row"
OWN_COLUMNS = frozenset({SIGN, VERSION, STORED_HASH, ROW_ID})
IS_LIVE = f"{SIGN} > 0"
VIEW_SUFFIX = "_live"


def view_of(table: TableName) -> TableName:
    """Returns the name of the view that shows a CDC table's live rows."""
    return TableName(table.database, table.table + VIEW_SUFFIX)


@dataclass(frozen=True)
class Sums:
    """The checksums of some rows, as the target holds them and as the source did."""

    written: Checksum = EMPTY
    exported: Checksum = EMPTY

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.written + other.written, self.exported + other.exported)


@dataclass(frozen=True)
class ChangedKeys:
    """A Parquet file whose columns, k0 and so on, hold the keys of rows that may have changed."""

    file: str
    # By their names on the target.
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Patch:
    """What one batch of changes did to a partition."""

    superseded_rows: int
    live_rows: int
    # How long its oldest change had waited.
    lag_seconds: int
    # Those of the superseded rows that no new row replaces.
    deleted_rows: int = 0


@dataclass(frozen=True)
class Departure:
    """A table that the source's log shows to have been dropped or renamed."""

    table: TableName
    renamed_to: TableName | None = None
