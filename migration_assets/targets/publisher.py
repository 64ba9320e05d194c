"""What a target does so that a write can be checked, read back and undone."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from migration_assets.model.fingerprint import Fingerprint
from migration_assets.model.parts import Parts
from migration_assets.model.table import Column, TableName
from migration_assets.targets.base import Parcel, Scratch


class Publisher(ABC):
    """For one live table."""

    # False where rows are copied and not linked, so that only a scan can read them back.
    has_part_hashes: bool
    # What to try if a write keeps reading back wrong.
    read_back_remedy: str

    @abstractmethod
    def parts(
        self, ids: Collection[str], staged: Scratch | Parcel | None = None
    ) -> tuple[Parts, Parts]:
        """Lists the parts of the live table and of the staged one, if they have hashes."""

    @abstractmethod
    def has_stable_default(self, column: Column) -> bool:
        """Returns whether the value that a load gives this column follows from the row alone."""

    @abstractmethod
    def filled_columns(
        self, columns: Sequence[Column], ids: Collection[str], batch: Scratch | None
    ) -> dict[str, list[str]]:
        """Names, by partition, the columns in which a live row differs from the default.

        With a batch of changes, only the rows that it supersedes are read.
        """

    @abstractmethod
    def keep_copy(self, ids: Collection[str], until: float) -> tuple[TableName, Fingerprint]:
        """Copies live partitions into a new table, which a sweep drops after `until`."""

    @abstractmethod
    def load_copy(self, scratch: Scratch, copy: TableName, columns: Collection[str]) -> None:
        """Loads these columns of a copy's rows."""

    @abstractmethod
    def overlay_live(self, scratch: Scratch, partition: str) -> None:
        """Under `sync: rows`, adds the live rows, which replace any that have their keys."""

    @abstractmethod
    def drop_copy(self, copy: TableName) -> None:
        """Drops a copy ahead of its time."""
