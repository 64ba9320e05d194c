"""What a target does so that a write can be read back, and undone."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from migration_assets.model.partition import Slot
from migration_assets.model.parts import Parts
from migration_assets.model.table import Column, TableName
from migration_assets.targets.base import Parcel, Scratch


class ColumnValues(NamedTuple):
    checksum: int
    # The rows in which the column differs from its default, as that is evaluated now.
    filled_rows: int


class Publisher(ABC):
    """For one live table."""

    # False where rows are copied and not linked, so that only a scan can read them back.
    has_part_hashes: bool

    @abstractmethod
    def parts(self, ids: Collection[str] | None, table: Scratch | Parcel | None = None) -> Parts:
        """Lists the parts that have rows, replaced ones too. The default is the live table."""

    @abstractmethod
    def checked_parts(self, scratch: Scratch) -> Parts:
        """Returns the parts that it had when its rows were last scanned."""

    @abstractmethod
    def back_up(self, backup: Scratch, slots: Collection[Slot]) -> None:
        """Links the live parts into an empty scratch table."""

    @abstractmethod
    def column_values(
        self, columns: Sequence[Column], ids: Collection[str], scratch: Scratch | None = None
    ) -> dict[Slot, dict[str, ColumnValues]]:
        """Scans these columns of the live table, or of the scratch table.

        The tombstones of a scratch table are subtracted from its checksums.
        """

    @abstractmethod
    def deleted_rows(self, scratch: Scratch) -> dict[str, int]:
        """Counts, by partition, the tombstones of a batch whose keys have no new row."""

    @abstractmethod
    def keep_copy(self, ids: Collection[str], until: float, deleted_after: int | None) -> TableName:
        """Copies live partitions into a new table, which a sweep drops after `until`.

        Under `sync: rows`, the copy also gets the rows deleted after version `deleted_after`.
        """

    @abstractmethod
    def load_copy(self, scratch: Scratch, copy: TableName) -> None: ...

    @abstractmethod
    def drop_copy(self, copy: TableName) -> None: ...
